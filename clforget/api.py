"""Running and checking a scenario, from Python. The commands of the same names call these functions.

Heavy libraries are imported inside the functions, after the input has been checked, so a slip is reported fast.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clforget.errors import UserError, unknown, within

if TYPE_CHECKING:
    from torch import nn

    from clforget.recipe import Recipe
    from clforget.registry import Plugin, Registry
    from clforget.scenario.config import Scenario
    from clforget.scenario.prepared import Prepared
    from clforget.tracking.results import Results

log = logging.getLogger(__name__)

ScenarioSource = str | Path | Mapping[str, Any]


def run(
    scenario: Any,
    *,
    strategies: str | Sequence[str] | None = None,
    seeds: Iterable[int] = (0,),
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
    device: str = "auto",
    model: str | Path | nn.Module | None = None,
    head: str | None = None,
    train: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Results:
    """Train each strategy on the sequence, and record what it retained in `out` and in MLflow.

    Args:
        scenario: a scenario file, a bundled name, a dict of a file's keys, or an Avalanche benchmark.
        strategies: texts such as "lora(rank=4)+ewc", in place of the scenario's.
        seeds: each strategy runs once with each.
        out: the folder for results and checkpoints, by default `runs/<scenario name>`. Work found there is reused.
        overrides: values for the scenario's keys, by dotted path, such as {"train.epochs": 3}.
        data_root: a local mirror in which hub ids are looked up first; by default $CLFORGET_DATA_ROOT.
        plugins: Python files or modules, or strategies, metrics, kinds and sources themselves.
        device: "auto", "cpu", "cuda" or "cuda:N".
        model: a hub id, a folder or an `nn.Module`, in place of the scenario's. A module is copied, not changed.
        head: the name of a module's last part. Without it, all of the module is backbone.
        train: settings that override the scenario's and the tasks'. An Avalanche benchmark has no others.
        quiet: show no progress.
    """
    from clforget.tasks.settings import TrainSettings
    from clforget.training.device import pick_device
    from clforget.validation import checked_options

    is_benchmark = hasattr(scenario, "streams")
    if is_benchmark and overrides:
        raise UserError("a benchmark has no keys to override. Pass train=, or give clforget.benchmark the overrides.")
    if not is_benchmark and isinstance(model, str | Path):  # its image processor must come with it
        source = str(Path(model).resolve()) if Path(model).is_dir() else str(model)
        overrides, model = {**(overrides or {}), "model.id": source, "model.revision": None}, None
    known = _registry(plugins)
    config = getattr(scenario, "description", None) if is_benchmark else _load(scenario, overrides, known)
    recipes = _recipes(strategies, config, known)
    settings = checked_options(TrainSettings, train or {}, "train setting")
    chosen_device = pick_device(device)
    if not (distinct_seeds := list(dict.fromkeys(map(int, seeds)))):
        raise UserError("give at least one seed.")
    prepared = None if is_benchmark or config is None else _prepare(config, data_root)

    from clforget.reporting.progress import Reporter
    from clforget.runner.loading import load_model
    from clforget.runner.sequence import Setting
    from clforget.runner.study import run_study
    from clforget.scenario.benchmark import build_benchmarks
    from clforget.scenario.experiences import BenchmarkReader
    from clforget.scenario.prepared import DEFAULT_ORDER
    from clforget.tracking.files import safe_name
    from clforget.tracking.mlflow_log import Tracker

    name = config.name if config else "avalanche"
    folder = _made(Path(out) if out else Path("runs", safe_name(name)))
    tracker = Tracker(name, folder)
    benchmarks = build_benchmarks(prepared) if prepared else {DEFAULT_ORDER: scenario}
    pretrained = load_model(next(iter(benchmarks.values())), model, head)
    headless = model is not None and not isinstance(model, str | Path) and head is None
    readers = {
        order: BenchmarkReader(benchmark, pretrained, settings, shared_head=headless)
        for order, benchmark in benchmarks.items()
    }
    setting = Setting(pretrained, chosen_device, folder, tracker, Reporter(quiet=quiet))
    return run_study(name, setting, readers, recipes, distinct_seeds, config.diagnostics if config else [])


def check(
    scenario: ScenarioSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
) -> dict[str, Any]:
    """Validate a scenario, read its data, and say what was read. No model is loaded."""
    known = _registry(plugins)
    config = _load(scenario, overrides, known)
    _recipes(None, config, known)
    prepared = _prepare(config, data_root)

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
    prepared = _prepare(_load(scenario, overrides, _registry(plugins)), data_root)
    if order is not None and order not in prepared.orders:
        raise unknown("order", order, prepared.orders)

    from clforget.scenario.benchmark import build_benchmarks

    return build_benchmarks(prepared)[order or next(iter(prepared.orders))]


def _registry(plugins: Iterable[Plugin]) -> Registry:
    from clforget.registry import Registry

    return Registry(plugins)


def _load(scenario: ScenarioSource, overrides: Mapping[str, Any] | None, known: Registry) -> Scenario:
    from clforget.scenario.file import load_scenario

    return load_scenario(scenario, overrides, known)


def _recipes(texts: str | Sequence[str] | None, config: Scenario | None, registry: Registry) -> list[Recipe]:
    from clforget.recipe import Recipe
    from clforget.validation import checked_options

    known = registry.strategies
    for task in config.tasks if config else []:
        with within(f"{task.name}: options"):
            for name, options in task.options.items():
                checked_options(known[name], options, f"{name} option")
    references = [reference.name for reference in config.references] if config else []
    if texts:
        distinct = dict.fromkeys([texts] if isinstance(texts, str) else texts)
        return [Recipe.parse(text, known, references) for text in distinct]
    if config is None:
        raise UserError("an Avalanche benchmark needs strategies=.")
    with within(config.origin):
        return [Recipe.parse(text, known, references) for text in dict.fromkeys(config.strategies)]


def _prepare(config: Scenario, data_root: str | Path | None) -> Prepared:
    from clforget.scenario.inspection import warnings
    from clforget.scenario.prepared import prepare

    root = data_root or os.environ.get("CLFORGET_DATA_ROOT")
    if root and not Path(root).expanduser().is_dir():
        raise UserError(f"the data root {root} is not a folder.")
    prepared = prepare(config, Path(root).expanduser() if root else None)
    for warning in warnings(prepared):
        log.warning("%s", warning)
    return prepared


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"results cannot be written to {folder}: {error.strerror}. Choose another --out.") from None
    return folder
