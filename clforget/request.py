"""What a command was asked for, checked and then opened.

Heavy libraries are imported inside the functions, after the input has been checked, so a slip is reported fast.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clforget.errors import UserError, within
from clforget.recipe import Recipe
from clforget.registry import Plugin, Registry
from clforget.scenario.config import Scenario
from clforget.scenario.file import load_scenario
from clforget.tasks.settings import TrainSettings
from clforget.tracking.files import absolute_if_folder, made, safe_name
from clforget.training.device import pick_device
from clforget.validation import checked_options

if TYPE_CHECKING:
    from torch import nn

    from clforget.runner.study import Study
    from clforget.scenario.prepared import Prepared

log = logging.getLogger(__name__)


class Request:
    """The arguments that `run` and `tune` have in common."""

    def __init__(
        self,
        scenario: Any,
        out: str | Path | None,
        overrides: Mapping[str, Any] | None,
        data_root: str | Path | None,
        plugins: Iterable[Plugin],
        device: str,
        model: str | Path | nn.Module | None,
        head: str | None,
        train: Mapping[str, Any] | None,
        quiet: bool,
    ) -> None:
        self._benchmark = scenario if hasattr(scenario, "streams") else None
        if self._benchmark is not None and overrides:
            raise UserError(
                "a benchmark has no keys to override. Pass train=, or give clforget.benchmark the overrides."
            )
        if self._benchmark is None and isinstance(model, str | Path):  # its image processor must come with it
            overrides, model = with_model(overrides, model), None
        self.known = Registry(plugins)
        self.config: Scenario | None = (
            load_scenario(scenario, overrides, self.known)
            if self._benchmark is None
            else getattr(scenario, "description", None)
        )
        self._train = checked_options(TrainSettings, train or {}, "train setting")
        self._device = pick_device(device)
        self._out, self._data_root, self._model, self._head, self._quiet = out, data_root, model, head, quiet

    def open(self, *, learnt: Collection[str] = (), tuning: bool = False) -> Study:
        """Read the data and load the model. `learnt` are the tasks of the checkpoints that runs go on from."""
        config, prepared = self.config, None
        if config and self._benchmark is None:
            config = config.model_copy(update={"pretraining": []}) if learnt else config
            prepared = prepare_data(config, self._data_root, learnt=learnt, tuning=tuning)

        from clforget.reporting.progress import Reporter
        from clforget.runner.loading import load_model
        from clforget.runner.sequence import Setting
        from clforget.runner.study import Study
        from clforget.scenario.benchmark import build_benchmarks
        from clforget.scenario.experiences import BenchmarkReader
        from clforget.scenario.prepared import DEFAULT_ORDER
        from clforget.tracking.mlflow_log import Tracker

        name = config.name if config else "avalanche"
        folder = made(Path(self._out) if self._out else Path("runs", safe_name(name)))
        tracker = Tracker(name, folder)
        benchmarks = build_benchmarks(prepared) if prepared else {DEFAULT_ORDER: self._benchmark}
        model, source = load_model(next(iter(benchmarks.values())), self._model, self._head)
        readers = {
            order: BenchmarkReader(benchmark, model, self._train, shared_head=source is None and self._head is None)
            for order, benchmark in benchmarks.items()
        }
        setting = Setting(model, model.fingerprint, self._device, folder, tracker, Reporter(quiet=self._quiet))
        if prepared and config and tuning:
            setting = replace(setting, held_out=_held_out(config, prepared))
        return Study(name, setting, readers, self.known, config.diagnostics if config else [], source)


def _held_out(config: Scenario, prepared: Prepared) -> dict[str, int]:
    counts = {task.config.name: task.config.limit.validation for task in prepared.tasks}
    return {
        f"tasks.{position}.limit.validation": count
        for position, task in enumerate(config.tasks)
        if (count := counts.get(task.name)) and not task.limit.validation
    }


def with_model(overrides: Mapping[str, Any] | None, model: str | Path) -> dict[str, Any]:
    return {**(overrides or {}), "model.id": absolute_if_folder(model), "model.revision": None}


def distinct_texts(texts: str | Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys([texts] if isinstance(texts, str) else texts or ()))


def distinct_seeds(seeds: Iterable[int]) -> list[int]:
    if not (distinct := list(dict.fromkeys(map(int, seeds)))):
        raise UserError("give at least one seed.")
    return distinct


def parse_recipes(texts: str | Sequence[str] | None, config: Scenario | None, registry: Registry) -> list[Recipe]:
    known = registry.strategies
    for task in config.tasks if config else []:
        with within(f"{task.name}: options"):
            for name, options in task.options.items():
                checked_options(known[name], options, f"{name} option")
    references = [reference.name for reference in config.references] if config else []
    if texts:
        return [Recipe.parse(text, known, references) for text in distinct_texts(texts)]
    if config is None:
        raise UserError("an Avalanche benchmark needs strategies=.")
    with within(config.origin):
        return [Recipe.parse(text, known, references) for text in distinct_texts(config.strategies)]


def prepare_data(
    config: Scenario, data_root: str | Path | None, *, learnt: Collection[str] = (), tuning: bool = False
) -> Prepared:
    from clforget.scenario.inspection import warnings
    from clforget.scenario.prepared import prepare

    root = data_root or os.environ.get("CLFORGET_DATA_ROOT")
    if root and not Path(root).expanduser().is_dir():
        raise UserError(f"the data root {root} is not a folder.")
    prepared = prepare(config, Path(root).expanduser() if root else None, learnt=learnt, tuning=tuning)
    for warning in warnings(prepared):
        log.warning("%s", warning)
    return prepared
