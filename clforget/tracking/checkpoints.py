"""Checkpoints at task boundaries, each under a key that hashes all that led to it.

Resuming, adding a strategy and appending a task are then one thing: finding a key that is already there.
"""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from clforget.code_hashing import source_of
from clforget.errors import UserError, unknown
from clforget.hashing import digest
from clforget.hookspecs import PROJECT
from clforget.tasks.kind import TaskKind
from clforget.tasks.task import Task
from clforget.tracking.files import read_json, replacing, write_json
from clforget.training.learner import Learner, TaskRecord

FORMAT = 1
#: Part of every key. Raise it when a change to the framework alters what training or scoring computes.
COMPUTATION = 1
MANIFEST = "checkpoint.json"


def boundary_keys(
    model: str, platform: str, recipe: str, seed: int, tasks: Sequence[Task], inherited: Sequence[str] = ()
) -> list[str]:
    """The key after each number of tasks. The first is the untouched model's, which all runs share.

    `inherited` are the keys of the first tasks, where a run goes on from a chosen checkpoint.
    """
    keys = [digest(COMPUTATION, model, platform), *inherited]
    for task in tasks[len(inherited) :]:
        keys.append(digest(keys[-1], recipe, seed, training_key(task)))
    return keys


def training_key(task: Task) -> str:
    stops = task.settings.patience and task.validation
    stops_by = [scoring_key(task, "validation"), metric_keys(task)[0]] if stops else []
    learns = [task.head, task.labels, task.fingerprints["train"], asdict(task.settings)]
    return digest(task.name, _kind(task), *learns, *stops_by)


def scoring_key(task: Task, split: str) -> str:
    fitted_on = task.fingerprints["train"] if task.head is None else None
    asked = (task.forms, asdict(task.decoding))
    return digest(task.name, _kind(task), task.head, task.labels, task.fingerprints.get(split), fitted_on, asked)


def metric_keys(task: Task) -> list[tuple[str, str, bool]]:
    """An edited metric gives other scores."""
    return [(metric.name, source_of(metric.compute), metric.lower_is_better) for metric in task.metrics]


def _kind(task: Task) -> Any:
    """A plugin's kind goes by its settings and its code as well."""
    own = [
        cls for cls in type(task.kind).__mro__ if issubclass(cls, TaskKind) and cls.__module__.split(".")[0] != PROJECT
    ]
    return [repr(task.kind), *map(source_of, own)] if own else task.kind.name


class Checkpoint:
    """A folder with the weights, the strategies' state, and the predictions made there."""

    def __init__(self, out: Path, key: str) -> None:
        self.out, self.key = out, key
        self.folder = out / "checkpoints" / key
        self._manifest = self.folder / MANIFEST

    def exists(self) -> bool:
        return self._manifest.exists()

    def about(self) -> dict[str, Any]:
        return read_json(self._manifest, FORMAT)

    def record(self) -> TaskRecord:
        return TaskRecord(**self.about()["record"])

    def chain(self) -> list["Checkpoint"]:
        """Those of all its tasks, from the first to itself."""
        chain = [self]
        for _ in range(self.about()["position"] - 1):
            chain.insert(0, Checkpoint(self.out, chain[0].about()["previous"]))
        return chain

    def after(self, task: str | None) -> "Checkpoint":
        """The one in its chain at which `task` ended. None is the last."""
        by_task = {link.about()["task"]["name"]: link for link in self.chain()}
        if task is not None and task not in by_task:
            raise unknown("task", task, by_task)
        return self if task is None else by_task[task]

    def copied_to(self, out: Path) -> "Checkpoint":
        copy = Checkpoint(out, self.key)
        if not copy.exists():
            for file in sorted(self.folder.iterdir(), key=lambda file: file.name == MANIFEST):
                with replacing(copy.folder / file.name) as temporary:
                    shutil.copyfile(file, temporary)
        return copy

    def save(
        self, record: TaskRecord, weights: Mapping[str, torch.Tensor], states: Any, about: Mapping[str, Any]
    ) -> None:
        state_tensors: dict[str, torch.Tensor] = {}
        layout = _flatten(states, state_tensors)
        for name, tensors in (("weights", weights), ("state", state_tensors)):
            with replacing(self.folder / f"{name}.safetensors") as temporary:
                save_file(_separate(tensors), temporary, {"format": "pt"})
        # Last, since this is the file that says the checkpoint exists.
        write_json(self._manifest, FORMAT, {**about, "record": asdict(record), "state": layout})

    def load(self, device: torch.device) -> tuple[dict[str, torch.Tensor], Any]:
        try:
            weights = load_file(self.folder / "weights.safetensors")
            state_tensors = load_file(self.folder / "state.safetensors")
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.folder} is damaged ({error}). Delete it, and that task is redone.") from None
        return weights, _rebuild(self.about()["state"], state_tensors, device)

    def scored(self, key: str) -> dict[str, Any] | None:
        path = self.folder / f"predictions-{key}.json"
        return read_json(path, FORMAT) if path.exists() else None

    def save_scored(self, key: str, scored: dict[str, Any]) -> None:
        write_json(self.folder / f"predictions-{key}.json", FORMAT, scored)

    def features_path(self, key: str) -> Path:
        return self.folder / f"features-{key}.safetensors"

    def features(self, key: str) -> np.ndarray:
        return load_file(self.features_path(key))["features"].numpy()

    def save_features(self, key: str, features: torch.Tensor) -> None:
        with replacing(self.features_path(key)) as temporary:
            save_file({"features": features}, temporary, {"format": "pt", "clforget_format": str(FORMAT)})


def resume(learner: Learner, tasks: Sequence[Task], checkpoints: Sequence[Checkpoint]) -> None:
    """Bring the learner to the end of `tasks`, each of which has its checkpoint."""
    for position in range(len(learner.run.tasks), len(tasks)):
        reshaped = checkpoints[position].record().reshaped
        if reshaped and position:  # so that `before_task` finds all as it did then
            learner.restore(*checkpoints[position - 1].load(learner.run.device))
        learner.begin(tasks[position])
        if reshaped:
            learner.prepare()
    learner.restore(*checkpoints[-1].load(learner.run.device))


def _separate(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do."""
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        separate[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(separate[name].untyped_storage().data_ptr())
    return separate


def _flatten(state: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """`state` as JSON, with its tensors moved to `tensors`."""
    if isinstance(state, torch.Tensor):
        tensors[str(len(tensors))] = state
        return {"tensor": str(len(tensors) - 1), "on_cpu": state.is_cpu}
    if isinstance(state, dict) and all(isinstance(key, str) for key in state):
        return {"dict": {key: _flatten(value, tensors) for key, value in state.items()}}
    if isinstance(state, list):
        return [_flatten(value, tensors) for value in state]
    if isinstance(state, float) and not math.isfinite(state):  # JSON has no such numbers
        return {"float": str(state)}
    if state is None or isinstance(state, str | int | float):
        return state
    raise UserError(
        f"a strategy's state holds a {type(state).__name__} that cannot be checkpointed. "
        "Use tensors, examples, numbers and text, in lists and in dicts with text keys."
    )


def _rebuild(layout: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    match layout:
        case {"tensor": name, "on_cpu": on_cpu}:
            return tensors[name].to("cpu" if on_cpu else device, copy=True)
        case {"float": text}:
            return float(text)
        case {"dict": items}:
            return {key: _rebuild(value, tensors, device) for key, value in items.items()}
        case list():
            return [_rebuild(value, tensors, device) for value in layout]
    return layout
