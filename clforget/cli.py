"""The `clforget` command."""

import io
import json
import logging
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal

import clforget
from clforget import __version__
from clforget.commands.flags import parse_overrides, parse_pairs, parse_row_names, parse_seeds, parse_span
from clforget.errors import RunsFailed, UserError, printable
from clforget.utils.process import tune_process

app = typer.Typer(
    help="Measure and mitigate what a pre-trained model forgets over a sequence of tasks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
new = typer.Typer(help="Write a working starting point.", no_args_is_help=True)
app.add_typer(new, name="new")

Scenario = Annotated[str, typer.Argument(help="A scenario file, or the name of a bundled one.")]
Folder = Annotated[Path, typer.Argument(help="The --out of an earlier run.")]
Strategies = Annotated[
    list[str] | None, typer.Option("--strategy", "-s", help="Replaces the scenario's. Repeat it for several.")
]
Out = Annotated[Path | None, typer.Option(help="For results and checkpoints; runs/NAME by default.")]
Baseline = Annotated[str | None, typer.Option(help="The strategy that others are set against; the first by default.")]
After = Annotated[str | None, typer.Option(metavar="TASK", help="Take the weights from where this task ended.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as train.epochs=3."),
]
DataRoot = Annotated[
    Path | None, typer.Option(help="A mirror in which hub ids are looked up first. Also $CLFORGET_DATA_ROOT.")
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file that registers its own parts.")]
Workers = Annotated[int, typer.Option(help="Runs to make side by side, each on a GPU or a share of the cores.")]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers make the runs.")]
Minutes = Annotated[float, typer.Option(help="The time between checkpoints inside a task.")]
Tuned = Annotated[str, typer.Option(help="A hub id or a folder: a whole model, or a PEFT adapter.")]
Base = Annotated[str | None, typer.Option(help="What it was tuned from; the scenario's model by default.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run the code that it comes with.")]


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if version:
        _say(f"clforget {__version__}")
        raise typer.Exit


@app.command()
def run(
    scenario: Scenario,
    strategies: Strategies = None,
    seeds: Annotated[str | None, typer.Option(help="Each strategy runs once with each, such as 0,1,2.")] = None,
    out: Out = None,
    tune: Annotated[int, typer.Option(metavar="TRIALS", help="First tune each strategy, on validation rows.")] = 0,
    start: Annotated[Path | None, typer.Option("--from", help="Resume from an earlier --out, or a checkpoint.")] = None,
    after: After = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the runs that --out lists.")] = False,
    assignments: Assignments = None,
    data_root: DataRoot = None,
    plugins: Plugins = None,
    device: Device = "auto",
    workers: Workers = 1,
    cluster: Cluster = None,
    checkpoint_minutes: Minutes = 5.0,
    trust_remote_code: Trust = False,
) -> None:
    """Train each strategy on the scenario's tasks, and compare what they retain."""
    results = clforget.run(
        scenario,
        strategies=strategies,
        seeds=None if seeds is None else parse_seeds(seeds),
        out=out,
        overrides=parse_overrides(assignments),
        data_root=data_root,
        plugins=plugins or (),
        device=device,
        workers=workers,
        cluster=cluster,
        checkpoint_minutes=checkpoint_minutes,
        trust_remote_code=trust_remote_code,
        tune=tune,
        start=start,
        overwrite=overwrite,
        after=after,
    )
    from clforget.reporting.terminal import results_tables

    results = clforget.Results.load(results.folder)  # with the scenario's earlier runs
    _show(results_tables(results))
    extras = {"samples.html": any(r.samples for r in results.runs), "diagnostics/": results.plots}
    written = ", ".join(["results.json", *(name for name, present in extras.items() if present)])
    _say(f"{written} and retention.png are in {results.folder}. To see the runs in MLflow: mlflow ui")
    _say(f"To see which strategy to take: {shlex.join(['clforget', 'report', str(results.folder)])}")


@app.command()
def tune(
    scenario: Scenario,
    strategies: Strategies = None,
    trials: Annotated[int, typer.Option(help="For each strategy. Those that are done are not run again.")] = 10,
    search: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUES", help="Also search ewc.strength=1e2:1e6, or train.epochs=1,2,4."),
    ] = None,
    probes: Annotated[bool, typer.Option("--probes", help="Count the probes' change, too.")] = False,
    seeds: Annotated[str, typer.Option(help="A trial's score is the mean over these.")] = "0",
    out: Out = None,
    assignments: Assignments = None,
    data_root: DataRoot = None,
    plugins: Plugins = None,
    device: Device = "auto",
    workers: Workers = 1,
    cluster: Cluster = None,
    checkpoint_minutes: Minutes = 5.0,
    trust_remote_code: Trust = False,
) -> None:
    """Search each strategy's options on validation rows, with the same number of trials."""
    found = clforget.tune(
        scenario,
        strategies=strategies,
        trials=trials,
        search={key: parse_span(key, values) for key, values in parse_pairs("--search", search)},
        probes=probes,
        seeds=parse_seeds(seeds),
        out=out,
        overrides=parse_overrides(assignments),
        data_root=data_root,
        plugins=plugins or (),
        device=device,
        workers=workers,
        cluster=cluster,
        checkpoint_minutes=checkpoint_minutes,
        trust_remote_code=trust_remote_code,
    )
    from clforget.commands.tune.search import score_in_words

    for tuned in found:
        best, first = (score_in_words(own, in_percent=tuned.in_percent) for own in (tuned.score, tuned.trials[0][1]))
        _say(f"{tuned.strategy}: {best} on validation, and {first} as written\n  {tuned.best}")
    settings = [*(assignments or ()), *(f"{key}={count}" for key, count in found[0].overrides.items())]
    flags: dict[str, Any] = {"-s": [t.best for t in found], "--set": settings, "--plugin": plugins}
    flags |= {"--data-root": data_root and [data_root], "--out": out and [out]}
    words = [word for flag, values in flags.items() for value in values or () for word in (flag, str(value))]
    _say(f"\nTo compare them: {shlex.join(['clforget', 'run', scenario, *words, '--seeds', '0,1,2'])}")


@app.command()
def report(
    folder: Folder,
    baseline: Baseline = None,
    title: Annotated[str | None, typer.Option(help="The study's name in table.tex.")] = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", metavar="STRATEGY=NAME", help="A row's name in table.tex.")
    ] = None,
    columns: Annotated[str, typer.Option(help="Those of table.tex, such as average,forgetting,seconds.")] = "",
    std: Annotated[bool, typer.Option("--std", help="In table.tex, ± is the standard deviation over seeds.")] = False,
) -> None:
    """Write a page that says which model to take, its table as LaTeX and CSV, and its plot as PDF."""
    from clforget.reporting.recommendation import decide

    wanted = [column.strip() for column in columns.split(",") if column.strip()]
    row_names, results = parse_row_names(names), clforget.Results.load(folder)
    page = clforget.report(results, baseline=baseline, title=title, names=row_names, columns=wanted, std=std)
    decision = decide(results, clforget.compare(results, baseline=baseline))
    _say(f"{f'Take {decision.strategy}' if decision.strategy else 'No winner'}. {decision.confidence}")
    _say(f"Wrote {page}, with table.tex, table.csv and retention.pdf beside it.")


@app.command()
def export(
    folder: Folder,
    to: Annotated[Path, typer.Option(help="A new or empty folder, or one with the same export.")],
    strategy: Annotated[str | None, typer.Option("--strategy", "-s", help="Needed if several ran.")] = None,
    task: Annotated[str | None, typer.Option(help="Whose head the model gets; the last by default.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a PEFT adapter.")] = False,
    seed: Annotated[int | None, typer.Option(help="The first by default.")] = None,
    order: Annotated[str | None, typer.Option(help="The first by default.")] = None,
    after: After = None,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Log it to MLflow's registry too.")] = None,
    model: Annotated[str | None, typer.Option(help="Where the base model is, if it has moved.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export in --to.")] = False,
    plugins: Plugins = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write a trained model as a folder that plain transformers loads."""
    written = clforget.export(
        folder,
        to=to,
        strategy=strategy,
        task=task,
        adapter=adapter,
        seed=seed,
        order=order,
        after=after,
        register=register,
        model=model,
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
        plugins=plugins or (),
    )
    registered = (
        f" MLflow has it as version {written.version}: models:/{register}/{written.version}" if register else ""
    )
    _say(f"Wrote {to}. Its README.md shows how to load it.{registered}")


@app.command()
def audit(
    tuned: Tuned,
    scenario: Annotated[str | None, typer.Argument(help="Without one, the drift from --base is measured.")] = None,
    base: Base = None,
    max_drop: Annotated[float | None, typer.Option(help="Exit with 1 past this. 0.02 is two points.")] = None,
    diagnostics: Annotated[bool, typer.Option(help="Measure how layers and representations moved.")] = True,
    out: Annotated[Path | None, typer.Option(help="runs/NAME-audit by default.")] = None,
    assignments: Assignments = None,
    data_root: DataRoot = None,
    plugins: Plugins = None,
    device: Device = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Say what a model forgot, whatever it was trained with."""
    found = clforget.audit(
        scenario,
        tuned=tuned,
        base=base,
        max_drop=max_drop,
        diagnostics=diagnostics,
        out=out,
        overrides=parse_overrides(assignments),
        data_root=data_root,
        plugins=plugins or (),
        device=device,
        trust_remote_code=trust_remote_code,
    )
    from clforget.commands.audit.pages import findings_table

    _show([findings_table(found)])
    _say(f"{found.outcome}. audit.html and audit.json, with the classes and examples, are in {found.folder}.")
    raise typer.Exit(0 if found.passed else 1)


@app.command()
def repair(
    scenario: Scenario,
    tuned: Tuned,
    to: Annotated[Path, typer.Option(help="A new or empty folder, for the repaired model.")],
    base: Base = None,
    max_drop: Annotated[float | None, typer.Option(help="How far a probe may fall from the base model.")] = None,
    max_task_drop: Annotated[float, typer.Option(help="How far a task may fall from the tuned model.")] = 0.05,
    out: Annotated[Path | None, typer.Option(help="runs/NAME-repair by default.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier model in --to.")] = False,
    assignments: Assignments = None,
    data_root: DataRoot = None,
    plugins: Plugins = None,
    device: Device = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Take back what a finished fine-tune forgot, and keep what it learnt."""
    found = clforget.repair(
        scenario,
        tuned=tuned,
        to=to,
        base=base,
        max_drop=max_drop,
        max_task_drop=max_task_drop,
        out=out,
        overwrite=overwrite,
        overrides=parse_overrides(assignments),
        data_root=data_root,
        plugins=plugins or (),
        device=device,
        trust_remote_code=trust_remote_code,
    )

    from clforget.commands.repair.pages import repair_tables

    _show(repair_tables(found))
    _say(f"{found.outcome}. repair.png and repair.json are in {found.folder}.")
    raise typer.Exit(0 if found.chosen else 1)


@app.command()
def check(
    scenario: Scenario,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    estimate: Annotated[bool, typer.Option(help="Estimate each strategy's memory and disk.")] = True,
    strategies: Strategies = None,
    assignments: Assignments = None,
    data_root: DataRoot = None,
    plugins: Plugins = None,
) -> None:
    """Validate a scenario, say what was read, and estimate memory and disk. Loads no weights."""
    from clforget.commands.check import check_in_this_process

    found = check_in_this_process(
        scenario, strategies, estimate, parse_overrides(assignments), data_root, plugins or ()
    )
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        from clforget.reporting.terminal import check_table, estimates_table

        _show([check_table(found), *([estimates_table(found)] if found["estimates"] else [])])


@app.command()
def clean(
    folder: Folder,
    keep: Annotated[list[str] | None, typer.Option(metavar="STRATEGY", help="Keep only its final weights.")] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Without this, nothing is deleted.")] = False,
) -> None:
    """Show which checkpoints a results folder can do without, and delete them if told to."""
    savings = clforget.clean(folder, keep=keep or None, delete=delete)
    for saving in savings:
        _say(f"{decimal(saving.bytes):>10}  {saving.what}. Without them you cannot {saving.cost}.")
    total = decimal(sum(saving.bytes for saving in savings))
    outcome = f"Freed {total}." if delete else f"Nothing was deleted. To free {total}, add --delete."
    _say(outcome if savings else "There is nothing to delete.")


@app.command("list")
def list_all(plugins: Plugins = None) -> None:
    """Show the strategies, scenarios, metrics, kinds and sources, with their options and where each is from."""
    from clforget.reporting.terminal import catalog_tables

    _show(catalog_tables(clforget.catalog(plugins=plugins or ())))


@new.command("scenario")
def new_scenario(name: str) -> None:
    """Write a scenario to ./NAME.yaml."""
    path = clforget.new_scenario(name)
    _say(f"Wrote {path}. Try it with: {shlex.join(['clforget', 'run', _as_argument(path)])}")


@new.command("data")
def new_data() -> None:
    """Write the tutorial's CSV files, with three months of a shop's made-up messages."""
    _say(f"Wrote {', '.join(map(str, clforget.new_data()))}.")


@new.command("plugin")
def new_plugin(name: str) -> None:
    """Write a package to ./NAME/, with a strategy called NAME and its tests."""
    folder = clforget.new_plugin(name)
    _say(f"Wrote {folder}/. Install it with: pip install -e './{folder}[test]'. Test it with: pytest {folder}")


def _say(text: str) -> None:
    print(printable(text))


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _show(tables: Iterable[Any]) -> None:
    console = Console()
    width = console.width if console.is_terminal else 160
    for table in tables:
        # Better a line that the terminal wraps than a number cut short.
        console.width = max(width, console.measure(table, options=console.options.update_width(1000)).minimum)
        console.print(table)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main() -> None:
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1")
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow encoding must not lose the table of a long run
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("warning: %(message)s"))
    logging.getLogger("clforget").addHandler(handler)
    logging.getLogger("clforget").propagate = False
    if int(os.environ.get("RANK", 0)) and "TORCHELASTIC_RUN_ID" in os.environ:  # the main process speaks for all
        sys.stdout = io.StringIO()
        handler.setLevel(logging.ERROR)
    try:
        app()
    except UserError as error:
        if isinstance(error, RunsFailed) and error.results and error.results.runs:
            from clforget.reporting.terminal import results_tables

            _show(results_tables(error.results))
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(1 if isinstance(error, RunsFailed) and not error.is_user_error else 2)
