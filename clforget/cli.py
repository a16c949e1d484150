"""The `clforget` command."""

import io
import json
import logging
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import clforget
from clforget import __version__
from clforget.errors import UserError, within
from clforget.process import tune_process

app = typer.Typer(
    help="Measure and mitigate what a pre-trained model forgets over a sequence of tasks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
new = typer.Typer(help="Write a working starting point.", no_args_is_help=True)
app.add_typer(new, name="new")

Scenario = Annotated[str, typer.Argument(help="A scenario file, or the name of a bundled one.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as train.epochs=3."),
]
DataRoot = Annotated[
    Path | None, typer.Option(help="A mirror in which hub ids are looked up first. Also $CLFORGET_DATA_ROOT.")
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file that registers its own parts.")]


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if version:
        print(f"clforget {__version__}")
        raise typer.Exit


@app.command()
def run(
    scenario: Scenario,
    strategies: Annotated[
        list[str] | None,
        typer.Option("--strategy", "-s", help="Replaces the scenario's. Repeat it for several."),
    ] = None,
    seeds: Annotated[str, typer.Option(help="Each strategy runs once with each, such as 0,1,2.")] = "0",
    out: Annotated[Path | None, typer.Option(help="For results and checkpoints; runs/NAME by default.")] = None,
    assignments: Assignments = None,
    data_root: DataRoot = None,
    plugins: Plugins = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Train each strategy on the scenario's tasks, and compare what they retain."""
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", seeds):
        raise UserError(f"--seeds takes whole numbers with commas between them, such as 0,1,2, not {seeds!r}.")
    tune_process()
    results = clforget.run(
        scenario,
        strategies=strategies,
        seeds=map(int, seeds.split(",")),
        out=out,
        overrides=_overrides(assignments),
        data_root=data_root,
        plugins=plugins or (),
        device=device,
    )
    from clforget.reporting.tables import results_tables

    _show(*results_tables(results))
    extras = {"samples.html": any(r.samples for r in results.runs), "diagnostics/": results.runs[0].diagnostics}
    written = ", ".join(["results.json", *(name for name, present in extras.items() if present)])
    print(f"{written} and retention.png are in {results.folder}. To see the runs in MLflow: mlflow ui")


@app.command()
def check(
    scenario: Scenario,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    assignments: Assignments = None,
    data_root: DataRoot = None,
    plugins: Plugins = None,
) -> None:
    """Validate a scenario, and say what was read. Loads no model."""
    report = clforget.check(scenario, overrides=_overrides(assignments), data_root=data_root, plugins=plugins or ())
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        from clforget.reporting.tables import check_table

        _show(check_table(report))


@app.command("list")
def list_all(plugins: Plugins = None) -> None:
    """Show the strategies, scenarios, metrics, kinds and sources, with their options and where each is from."""
    from clforget.reporting.tables import catalog_tables

    _show(*catalog_tables(clforget.catalog(plugins=plugins or ())))


@new.command("scenario")
def new_scenario(name: str) -> None:
    """Write a scenario to ./NAME.yaml."""
    path = clforget.new_scenario(name)
    print(f"Wrote {path}. Try it with: clforget run {path}")


@new.command("plugin")
def new_plugin(name: str) -> None:
    """Write a package to ./NAME/, with a strategy called NAME and its tests."""
    folder = clforget.new_plugin(name)
    print(f"Wrote {folder}/. Install it with: pip install -e './{folder}[test]'. Test it with: pytest {folder}")


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    from clforget.scenario.file import parse_yaml

    overrides = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        with within(f"--set {assignment}"):
            if not equals:
                raise UserError("write KEY=VALUE, such as train.epochs=3.")
            overrides[key.strip()] = parse_yaml(value)
    return overrides


def _show(*tables: Any) -> None:
    console = Console()
    width = console.width if console.is_terminal else 160
    for table in tables:
        # Better a line that the terminal wraps than a number cut short.
        console.width = max(width, console.measure(table, options=console.options.update_width(1000)).minimum)
        console.print(table)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow encoding must not lose the table of a long run
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("clforget").addHandler(handler)
    logging.getLogger("clforget").propagate = False
    try:
        app()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
