"""Running, tuning and checking a scenario, from Python. The commands of the same names call these functions.

Heavy libraries are imported inside the functions, after the input has been checked, so a slip is reported fast.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clforget import team
from clforget.errors import UserError, unknown, within
from clforget.registry import Plugin, Registry
from clforget.request import Arguments, Request, distinct_seeds, distinct_texts, parse_recipes, prepare_data
from clforget.scenario.file import load_scenario
from clforget.tracking.files import claimed, made

if TYPE_CHECKING:
    from torch import nn

    from clforget.runner.study import Study
    from clforget.tracking.courier import Courier
    from clforget.tracking.results import Results
    from clforget.tuning.search import Tuned

CHECKPOINT_MINUTES = 5.0

ScenarioSource = str | Path | Mapping[str, Any]


def run(
    scenario: Any,
    *,
    strategies: str | Sequence[str] | None = None,
    seeds: Iterable[int] | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
    device: str = "auto",
    model: str | Path | nn.Module | None = None,
    head: str | None = None,
    train: Mapping[str, Any] | None = None,
    tune: int = 0,
    start: str | Path | None = None,
    after: str | None = None,
    workers: int = 1,
    cluster: str | None = None,
    checkpoint_minutes: float = CHECKPOINT_MINUTES,
    trust_remote_code: bool = False,
    quiet: bool = False,
) -> Results:
    """Train each strategy on the sequence, and record what it retained in `out` and in MLflow.

    Args:
        scenario: a scenario file, a bundled name, a dict of a file's keys, or an Avalanche benchmark.
        strategies: texts such as "lora(rank=4)+ewc", in place of the scenario's.
        seeds: each strategy runs once with each; by default 0 alone.
        out: the folder for results and checkpoints, by default `runs/<scenario name>`. Work found there is reused.
        overrides: values for the scenario's keys, by dotted path, such as {"train.epochs": 3}.
        data_root: a local mirror in which hub ids are looked up first; by default $CLFORGET_DATA_ROOT.
        plugins: Python files or modules, or strategies, metrics, kinds and sources themselves.
        device: "auto", "cpu", "cuda" or "cuda:N".
        model: a hub id, a folder or an `nn.Module`, in place of the scenario's. A module is copied, not changed.
        head: the name of a module's last part. Without it, all of the module is backbone.
        train: settings that override the scenario's and the tasks'. An Avalanche benchmark has no others.
        tune: first give each strategy this many trials on validation rows, with the first seed, and run its best.
        start: an earlier `out`, or a checkpoint's folder, to go on from. `strategies` and `seeds` pick among its runs.
        after: go on from where this task ended there, and not from the last.
        workers: make this many runs side by side, each on a GPU or on its share of the cores.
        cluster: the address of a Dask scheduler, whose workers then make the runs.
        checkpoint_minutes: the time between checkpoints inside a task.
        trust_remote_code: let the model run the code that it comes with.
        quiet: show no progress.

    Raises:
        RunsFailed: once the other runs have finished, if any failed.
    """
    request = Request(Arguments.among(locals()))
    if start is not None:
        if tune:
            raise UserError("a run goes on with the options that it began with, so --from cannot be tuned.")
        return _go_on(request, Path(start), distinct_texts(strategies), list(map(int, seeds or ())), after)
    if after is not None:
        raise UserError("--after says where in an earlier run to go on from. Name that run with --from.")
    if tune < 0:
        raise UserError("--tune takes a number of trials.")
    recipes = parse_recipes(strategies, request.config, request.known)
    chosen_seeds = distinct_seeds((0,) if seeds is None else seeds)
    with _opened(request, tuning=bool(tune)) as (study, courier):
        from clforget.runner.collecting import run_all

        if tune:
            from clforget.tuning.search import Search

            found = Search(study, chosen_seeds[:1], {}, probes=False).tune(recipes, tune)
            written = {tuned.best: tuned.strategy for tuned in found}
            best = parse_recipes(list(written), request.config, request.known)
            recipes = [replace(recipe, tuned_from=written[recipe.text]) for recipe in best]
        return run_all(study, study.plan(recipes, chosen_seeds), courier)


@contextmanager
def _opened(request: Request, **purpose: Any) -> Iterator[tuple[Study, Courier]]:
    """With the data read, the model loaded and the results folder claimed."""
    request.arguments = replace(request.arguments, **purpose)
    prepared = request.prepare()

    import_module("clforget.scenario.avalanche_bridge")  # now: in a process group, Avalanche imports only on rank 0
    from clforget.tracking.courier import Courier

    with ExitStack() as stack:
        stack.enter_context(team.together(request.device))
        stack.enter_context(claimed(made(request.folder)))
        courier = stack.enter_context(Courier(request.folder))
        study = request.study(prepared, courier.outbox(request.name))
        if request.has_workers:
            from clforget import workers

            study.workers = stack.enter_context(workers.started(request, study.setting.outbox))
        yield study, courier


def _go_on(request: Request, start: Path, strategies: list[str], seeds: list[int], after: str | None) -> Results:
    from clforget.runner.collecting import run_all
    from clforget.runner.continuing import find_starts

    with within(f"--from {start}"):
        starts = find_starts(start, strategies, seeds, after)
        pairs = []
        for found in starts:
            (recipe,) = parse_recipes(found.strategy, request.config, request.known)
            recipe = recipe.with_defaults(found.checkpoint.about()["options"])
            pairs.append((found, replace(recipe, tuned_from=found.tuned_from)))
    learnt = {outline["name"] for found in starts for outline in found.outlines}
    with _opened(request, learnt=learnt, tuning=starts[0].checkpoint.about()["held_out"]) as (study, courier):
        return run_all(study, study.plan_from(pairs), courier)


def tune(
    scenario: Any,
    *,
    strategies: str | Sequence[str] | None = None,
    trials: int = 10,
    search: Mapping[str, tuple[float, float] | list[Any]] | None = None,
    probes: bool = False,
    seeds: Iterable[int] = (0,),
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
    device: str = "auto",
    model: str | Path | nn.Module | None = None,
    head: str | None = None,
    train: Mapping[str, Any] | None = None,
    workers: int = 1,
    cluster: str | None = None,
    checkpoint_minutes: float = CHECKPOINT_MINUTES,
    trust_remote_code: bool = False,
    quiet: bool = False,
) -> list[Tuned]:
    """Search each strategy's options for the best final average on validation rows. No test row is scored.

    Args:
        trials: for each strategy. The first is the strategy as written, and those found in `out` are not run again.
        search: more options to search, or other values: {"ewc.strength": (1e2, 1e6), "train.epochs": [1, 2, 4]}.
        probes: add the probes' mean change, on their validation rows, to the average.
        seeds: a trial's score is the mean over these, and over the orders. The other arguments are `run`'s.
    """
    from clforget.tuning.space import check_asked

    request = Request(Arguments.among(locals()))
    recipes, chosen_seeds = parse_recipes(strategies, request.config, request.known), distinct_seeds(seeds)
    if trials < 1:
        raise UserError("give at least one trial.")
    check_asked(search or {}, recipes)

    with _opened(request, tuning=True) as (study, _):
        from clforget.tuning.search import Search

        return Search(study, chosen_seeds, search or {}, probes=probes).tune(recipes, trials)


def check(
    scenario: ScenarioSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
) -> dict[str, Any]:
    """Validate a scenario, read its data, and say what was read. No model is loaded."""
    known = Registry(plugins)
    config = load_scenario(scenario, overrides, known)
    parse_recipes(None, config, known)
    prepared = prepare_data(config, data_root)

    from clforget.scenario.inspection import describe

    return describe(prepared)


def benchmark(
    scenario: ScenarioSource,
    *,
    order: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
) -> Any:
    """The scenario as an Avalanche `CLScenario`, in the named order or else the first."""
    prepared = prepare_data(load_scenario(scenario, overrides, Registry(plugins)), data_root)
    if order is not None and order not in prepared.orders:
        raise unknown("order", order, prepared.orders)

    from clforget.scenario.benchmark import build_benchmarks

    return build_benchmarks(prepared)[order or next(iter(prepared.orders))]
