"""Running, tuning and checking a scenario, from Python. The commands of the same names call these functions.

transformers, Avalanche and MLflow are imported only once the input has been checked, so an error is reported fast.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clforget.errors import UserError, unknown, within
from clforget.migrations import LATEST_DEFAULTS
from clforget.plugin_system.registry import Plugin, Registry
from clforget.runner.request import Request, distinct_seeds, distinct_texts, parse_specs, prepare_data
from clforget.scenario.loader import ScenarioSource, load_scenario
from clforget.tracking.atomic_io import claimed, made
from clforget.tracking.folder import INPUTS, begin, copy_over, defaults_of, training_inputs
from clforget.tracking.ownership import check_ours
from clforget.tracking.results import FILE, PLOT
from clforget.utils import distributed
from clforget.utils.extras import require

if TYPE_CHECKING:
    from torch import nn

    from clforget.commands.tune.search import Tuned
    from clforget.runner.study import Study
    from clforget.tracking.mlflow.uploader import MlflowUploader
    from clforget.tracking.results import Results

log = logging.getLogger(__name__)

CHECKPOINT_MINUTES = 5.0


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
    model: str | Path | nn.Module | Callable[[], nn.Module] | None = None,
    head: str | None = None,
    train: Mapping[str, Any] | None = None,
    tune: int = 0,
    start: str | Path | None = None,
    after: str | None = None,
    overwrite: bool = False,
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
            A function that makes a module is called under each seed.
        head: the name of a module's last part. Without it, all of the module is backbone.
        train: settings that override the scenario's and the tasks'. An Avalanche benchmark has no others.
        tune: first give each strategy this many trials on validation rows, with the first seed, and run its best.
        start: an earlier `out`, or a checkpoint's folder, to resume from. `strategies` and `seeds` pick among its runs.
        after: resume from where this task ended there, and not from the last.
        overwrite: let this command's runs take the place of those that `out` lists.
        workers: make this many runs side by side, each on a GPU or on its share of the cores.
        cluster: the address of a Dask scheduler, whose workers then make the runs.
        checkpoint_minutes: the time between checkpoints inside a task.
        trust_remote_code: let the model run the code that it comes with.
        quiet: show no progress.

    Raises:
        RunsFailed: once the other runs have finished, if any failed.
    """
    request = Request(
        scenario=scenario,
        out=out,
        overrides=overrides,
        data_root=data_root,
        plugins=plugins,
        device=device,
        model=model,
        head=head,
        train=train,
        workers=workers,
        cluster=cluster,
        checkpoint_minutes=checkpoint_minutes,
        trust_remote_code=trust_remote_code,
        quiet=quiet,
    )
    if start is not None:
        if tune:
            raise UserError("a run resumes with the options that it began with, so --from cannot be tuned.")
        return _resume(request, Path(start), distinct_texts(strategies), list(map(int, seeds or ())), after, overwrite)
    if after is not None:
        raise UserError("--after says where in an earlier run to resume from. Name that run with --from.")
    if tune < 0:
        raise UserError("--tune takes a number of trials.")
    if tune:
        require("tune")
    specs = parse_specs(strategies, request.config, request.registry)
    chosen_seeds = distinct_seeds((0,) if seeds is None else seeds)
    check_ours(request.folder, [FILE, PLOT])
    request.tuning, request.defaults = bool(tune), LATEST_DEFAULTS if overwrite else defaults_of(request.folder)
    with _opened(request) as (study, uploader):
        from clforget.runner.history import History
        from clforget.runner.run_all import run_all

        history = History(study, request.identity(), overwrite=overwrite)
        history.check_same_scenario([study.reader(order).task_sequence() for order in study.orders])
        if tune:
            from clforget.commands.tune.search import Search

            found = Search(study, chosen_seeds[:1], {}, probes=False).tune(specs, tune)
            written = {tuned.best: tuned.strategy for tuned in found}
            best = parse_specs(list(written), request.config, request.registry)
            specs = [replace(spec, tuned_from=written[spec.text]) for spec in best]
        return run_all(study, study.plan(specs, chosen_seeds), history, uploader)


@contextmanager
def _opened(request: Request, copy_in: Callable[[], None] = lambda: None) -> Iterator[tuple[Study, MlflowUploader]]:
    """With the data read, the model loaded and the results folder claimed. `copy_in` puts files into that folder."""
    if request.defaults != LATEST_DEFAULTS:
        log.warning("these runs began under an earlier release, and keep its defaults: see CHANGELOG.md")
    device = request.torch_device
    prepared = request.prepare()

    import_module("clforget.scenario.avalanche.imports")  # now: in a process group, Avalanche imports only on rank 0
    from clforget.tracking.mlflow.uploader import MlflowUploader

    with ExitStack() as stack:
        stack.enter_context(distributed.process_group(device))
        stack.enter_context(claimed(made(request.folder)))
        distributed.run_on_main(lambda: begin(request.folder))
        distributed.run_on_main(copy_in)
        uploader = stack.enter_context(MlflowUploader(request.folder))
        study = request.open_study(prepared, uploader.outbox(request.name))
        if request.has_workers:
            from clforget.runner import dask_workers

            study.workers = stack.enter_context(dask_workers.started(request, study.outbox))
        yield study, uploader


def _resume(
    request: Request, start: Path, strategies: list[str], seeds: list[int], after: str | None, overwrite: bool
) -> Results:
    from clforget.runner import base_files
    from clforget.runner.history import History
    from clforget.runner.resume_from import failed_before, find_starts
    from clforget.runner.run_all import run_all

    with within(f"--from {start}"):
        starts = find_starts(start, strategies, seeds, after)
        failures, pairs = failed_before(start, starts if strategies else None), []
        for found in starts:
            (spec,) = parse_specs(found.strategy, request.config, request.registry, resumed=True)
            spec = spec.with_defaults(found.checkpoint.about()["options"])
            pairs.append((found, replace(spec, tuned_from=found.tuned_from)))
    check_ours(request.folder, [FILE, PLOT])
    earlier, about = starts[0].checkpoint.out, starts[0].checkpoint.about()
    outlines = [outline for found in starts for outline in found.outlines]
    rows = {outline["rows"] for outline in outlines}
    files = [f"{INPUTS}/{own}.json" for own in rows] + base_files.names_in(earlier, about["base_files"])
    request.learnt, request.trained_on = {outline["name"] for outline in outlines}, training_inputs(earlier, rows)
    request.base_files, request.tuning, request.defaults = about["base_files"], about["held_out"], about["defaults"]
    with _opened(request, partial(copy_over, earlier, request.folder, files)) as (study, uploader):
        history = History(study, request.identity(), overwrite=overwrite, inherited_failures=failures)
        plans = study.plan_from(pairs)
        if earlier.samefile(request.folder):
            history.check_all_resume(plans)
        history.check_same_scenario([study.sequence(plan) for plan in plans], continued=True)
        return run_all(study, plans, history, uploader)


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
    model: str | Path | nn.Module | Callable[[], nn.Module] | None = None,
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
    require("tune")
    from clforget.commands.tune.space import check_asked

    request = Request(
        scenario=scenario,
        out=out,
        overrides=overrides,
        data_root=data_root,
        plugins=plugins,
        device=device,
        model=model,
        head=head,
        train=train,
        workers=workers,
        cluster=cluster,
        checkpoint_minutes=checkpoint_minutes,
        trust_remote_code=trust_remote_code,
        quiet=quiet,
    )
    specs, chosen_seeds = parse_specs(strategies, request.config, request.registry), distinct_seeds(seeds)
    if trials < 1:
        raise UserError("give at least one trial.")
    check_asked(search or {}, specs)

    request.tuning, request.defaults = True, defaults_of(request.folder)
    with _opened(request) as (study, _):
        from clforget.commands.tune.search import Search

        return Search(study, chosen_seeds, search or {}, probes=probes).tune(specs, trials)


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

    from clforget.scenario.avalanche.to_benchmark import build_benchmarks

    return build_benchmarks(prepared)[order or next(iter(prepared.orders))]
