"""What a command was asked for, checked and then opened.

transformers, Avalanche and MLflow are imported only once the input has been checked, so an error is reported fast.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
from torch import nn

from clforget.errors import UserError, within
from clforget.migrations import DEFAULTS, LATEST_DEFAULTS
from clforget.plugin_system.registry import Registry, as_list
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.scenario.default_probe import with_default_probe
from clforget.scenario.loader import load_scenario
from clforget.scenario.schema import Scenario
from clforget.tasks.config import TrainSettings
from clforget.tracking.atomic_io import absolute_if_folder, safe_name
from clforget.utils import distributed
from clforget.utils.device import pick_device
from clforget.utils.extras import require
from clforget.utils.hashing import digest
from clforget.utils.option_validation import checked_options
from clforget.utils.rng import CPU, seeded

if TYPE_CHECKING:
    from clforget.runner.study import Study
    from clforget.scenario.prepare import Prepared
    from clforget.tracking.mlflow.outbox import Outbox

log = logging.getLogger(__name__)

DATA_ROOT = "CLFORGET_DATA_ROOT"
UNGUARDED = 'the workers could not start. A script must make this call under if __name__ == "__main__":'


@dataclass(kw_only=True)
class Request:
    """The arguments that `run` and `tune` have in common. A worker is sent these, and opens the same study."""

    scenario: Any
    out: str | Path | None
    overrides: Mapping[str, Any] | None
    data_root: str | Path | None
    plugins: Any
    device: str
    model: str | Path | nn.Module | Callable[[], nn.Module] | None
    head: str | None
    train: Mapping[str, Any] | None
    workers: int
    cluster: Any
    checkpoint_minutes: float
    trust_remote_code: bool
    quiet: bool
    #: The tasks of the checkpoints that runs resume from.
    learnt: Collection[str] = ()
    #: Hashes of the inputs that those were trained on, and the name of their copy of the base model's small files.
    trained_on: Collection[str] = ()
    base_files: str | None = None
    tuning: bool = False
    #: The version of the defaults that the results folder began with.
    defaults: int = LATEST_DEFAULTS

    def __post_init__(self) -> None:
        self.data_root, self.plugins = self.data_root or os.environ.get(DATA_ROOT), as_list(self.plugins)
        if self._has_benchmark and self.overrides:
            raise UserError(
                "a benchmark has no keys to override. Pass train=, or give clforget.benchmark the overrides."
            )
        if not self._has_benchmark and isinstance(self.model, str | Path):  # its image processor must come with it
            self.overrides, self.model = with_model(self.overrides, self.model), None
        self.train = checked_options(TrainSettings, self.train or {}, "train setting")
        self._check_sharing()

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.plugins)

    @cached_property
    def config(self) -> Scenario | None:
        """None for one of Avalanche's own benchmarks."""
        if self._has_benchmark:
            return getattr(self.scenario, "description", None)
        return load_scenario(self.scenario, self.overrides, self.registry)

    @cached_property
    def torch_device(self) -> torch.device:
        return CPU if self.cluster else pick_device(self.device)

    @property
    def name(self) -> str:
        return self.config.name if self.config else "avalanche"

    @property
    def folder(self) -> Path:
        return Path(self.out) if self.out else Path("runs", safe_name(self.name))

    @property
    def _has_benchmark(self) -> bool:
        return hasattr(self.scenario, "streams")

    @property
    def has_workers(self) -> bool:
        return self.workers > 1 or bool(self.cluster)

    def prepare(self) -> Prepared | None:
        """Read the data, unless a benchmark has it."""
        config = self.config
        if config is None or self._has_benchmark:
            return None
        config = config.model_copy(update={"pretraining": []}) if self.learnt else config
        former = DEFAULTS[self.defaults]
        config = config if former.no_default_probe else with_default_probe(config)
        return prepare_data(
            config.model_copy(update={"train": {**former.train, **config.train}}),
            self.data_root,
            learnt=self.learnt,
            trained_on=self.trained_on,
            tuning=self.tuning,
            split_by_row=former.split_by_row,
        )

    def identity(self) -> list[str]:
        """See `Results.identity`. Paths count from the results folder, so that the project can be moved."""
        if self.config is None:
            return []
        place = os.path.relpath(self.config.folder, self.folder) if _same_drive(self.config.folder, self.folder) else ""
        data = [
            digest(task.name, task.data.model_dump(), task.data.named_sources or place) for task in self.config.tasks
        ]
        return [*data, digest(place, self.config._file.name)] if self.config._file else data

    def open_study(self, prepared: Prepared | None, outbox: Outbox) -> Study:
        """Load the model, and encode the data for it."""
        from clforget.models.loading.hub_files import trusting
        from clforget.models.text.base import TokenModel
        from clforget.reporting.progress import Reporter
        from clforget.runner.base_files import as_recorded, keep_base_files
        from clforget.runner.model_loading import load_model
        from clforget.runner.restoring import under_defaults, with_new_head
        from clforget.runner.study import Study
        from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
        from clforget.scenario.avalanche.to_benchmark import build_benchmarks
        from clforget.scenario.prepare import DEFAULT_ORDER

        config, train = self.config, dict(self.train or {})
        former, make = DEFAULTS[self.defaults], self.model if _is_factory(self.model) else None
        place = {"id": config.model_source, "revision": config.model.revision} if config else {}
        if isinstance(self.model, str | Path):  # given with a benchmark
            place = {"id": str(self.model), "revision": None}
        with (
            trusting(self.trust_remote_code),
            as_recorded(self.folder, {"base_files": self.base_files} if place else {}, place),
        ):
            benchmarks = build_benchmarks(prepared) if prepared else {DEFAULT_ORDER: self.scenario}
            load = partial(load_model, next(iter(benchmarks.values())), head=self.head, device=self.torch_device)
            model, source = load(made_under(0, make) if make else cast(Any, self.model))
        if isinstance(model, TokenModel) and self.registry.models.get(model.family.name, model.family) != model.family:
            model.use_family(self.registry.models[model.family.name])
        if source:
            source["files"] = self.base_files or distributed.run_on_main(partial(keep_base_files, self.folder, source))
            source |= {"remote_code": True} if self.trust_remote_code else {}
        model.is_confidential = bool(config and config.examples == "none")
        new_head = bool(config and config.model.head == "new" and source)
        model = with_new_head(model) if new_head else model
        given = set(train).union(*([config.train, *(task.train for task in config.tasks)] if config else ()))
        train = {key: value for key, value in former.train.items() if not prepared and key not in given} | train
        shared_head = source is None and self.head is None
        encoded: dict[Any, Any] = {}
        readers = {
            order: BenchmarkReader(benchmark, model, train, shared_head=shared_head, encoded=encoded)
            for order, benchmark in benchmarks.items()
        }
        study = Study(
            name=self.name,
            model=under_defaults(model, self.defaults),
            loaded_fingerprint=model.fingerprint,
            source=source,
            orders=readers,
            registry=self.registry,
            device=self.torch_device,
            out=self.folder,
            outbox=outbox,
            reporter=Reporter(quiet=self.quiet or not distributed.is_main_process()),
            checkpoint_minutes=self.checkpoint_minutes,
            diagnostics=config.diagnostics if config else [],
            examples=config.examples if config else "folder",
            defaults=self.defaults,
            new_head=new_head,
            held_out=_held_out(config, prepared) if prepared and config and self.tuning else {},
        )
        if make:
            study.model_for = lru_cache(1)(lambda seed: load(made_under(seed, make))[0])
        if source is None and not former.plain_head_apart:
            study.following = {"head_lr", "head_weight_decay"} - given
        return study

    def _check_sharing(self) -> None:
        if not self.checkpoint_minutes >= 0:
            raise UserError("--checkpoint-minutes takes a number from 0 up.")
        if self.workers < 1:
            raise UserError("--workers takes a number from 1 up.")
        if self.workers > 1 and self.cluster:
            raise UserError("a cluster has its own workers. Give --workers or --cluster, not both.")
        if self.has_workers:
            require("parallel")
        if self.has_workers and getattr(multiprocessing.current_process(), "_inheriting", False):
            raise UserError(UNGUARDED)  # a worker is running the user's script again, and would wait for its lock
        if self.has_workers and distributed.under_torchrun():
            raise UserError("torchrun's processes share each run. Leave out --workers and --cluster, or torchrun.")


def _is_factory(model: Any) -> TypeGuard[Callable[[], nn.Module]]:
    return callable(model) and not isinstance(model, nn.Module)


def made_under(seed: int, make: Callable[[], nn.Module]) -> nn.Module:
    with seeded(seed):
        module = make()
    if not isinstance(module, nn.Module):
        raise UserError(f"the function given as model= must return an nn.Module, not {module!r:.60}.")
    return module


def _same_drive(one: Path, other: Path) -> bool:
    return one.resolve().drive == other.resolve().drive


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


def parse_specs(
    texts: str | Sequence[str] | None, config: Scenario | None, registry: Registry, *, resumed: bool = False
) -> list[StrategySpec]:
    known = registry.strategies
    for task in config.tasks if config else []:
        with within(f"{task.name}: options"):
            for name, options in task.options.items():
                checked_options(known[name], options, f"{name} option")
    references = [reference.name for reference in config.references] if config else []
    if texts:
        return [StrategySpec.parse(text, known, references, resumed=resumed) for text in distinct_texts(texts)]
    if config is None:
        raise UserError("an Avalanche benchmark needs strategies=.")
    with within(config.origin):
        return [StrategySpec.parse(text, known, references) for text in distinct_texts(config.strategies)]


def prepare_data(config: Scenario, data_root: str | Path | None, **purpose: Any) -> Prepared:
    from clforget.scenario.check import warnings
    from clforget.scenario.prepare import prepare

    root = data_root or os.environ.get(DATA_ROOT)
    if root and not Path(root).expanduser().is_dir():
        raise UserError(f"the data root {root} is not a folder.")
    prepared = prepare(config, Path(root).expanduser() if root else None, **purpose)
    for warning in warnings(prepared):
        log.warning("%s", warning)
    return prepared
