"""What a checkpoint keeps of its task and of the training, so that its model can be rebuilt when the rows are gone."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NoReturn, SupportsIndex

from clforget.errors import UserError
from clforget.kinds.base import TaskKind
from clforget.tasks.config import TrainSettings
from clforget.tasks.metrics.scores import Metric
from clforget.tasks.task import Example, Task
from clforget.tracking.checkpoints.schema import TaskInfo, TrainingInfo
from clforget.training.learner import TaskRecord
from clforget.utils.option_validation import checked_keys, checked_options


class _Gone(list[Example]):
    """An empty list would let a strategy that goes back to old rows train on less, in silence."""

    def __init__(self, task: str) -> None:
        self._task = task

    def _refuse(self) -> NoReturn:
        raise UserError(f"it needs the rows that {self._task} was trained on, and they are gone or have changed.")

    def __iter__(self) -> Iterator[Example]:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        self._refuse()


def outline(task: Task) -> TaskInfo:
    return {
        "name": task.name,
        "kind": task.kind.name,
        "kind_keys": dict(task.kind_keys),
        "metric": task.metrics[0].name,
        "head": task.head,
        "labels": list(task.labels),
        "class_prompts": list(task.class_prompts),
        "has_task_id": task.has_task_id,
        "settings": asdict(task.settings),
        "mean_target_tokens": task.mean_target_tokens,
        "white_levels": task.white_levels,
        "rows": task.fingerprints["train"],
    }


def from_outline(kept: TaskInfo, kinds: Mapping[str, TaskKind], metrics: Mapping[str, Metric]) -> Task:
    kind, keys = kinds[kept["kind"]], kept["kind_keys"]
    kind = kind.with_keys(checked_keys(type(kind), keys))
    return Task(
        kept["name"],
        kind,
        kept["head"],
        tuple(kept["labels"]),
        TrainSettings(**checked_options(TrainSettings, kept["settings"], "train setting")),
        (metrics.get(kept["metric"]) or metrics[kind.default_metric],),
        class_prompts=tuple(kept["class_prompts"]),
        has_task_id=kept["has_task_id"],
        train=_Gone(kept["name"]),
        fingerprints={"train": kept["rows"]},
        white_levels=kept["white_levels"],
        kind_keys=keys,
        mean_target_tokens=kept["mean_target_tokens"],
    )


def stored_record(record: TaskRecord) -> TrainingInfo:
    return {
        "losses": record.losses,
        "examples_seen": record.examples_seen,
        "seconds": record.seconds,
        "trainable_parameters": record.trainable_parameters,
        "state_bytes": record.state_bytes,
        "reshaped": record.reshaped,
        "validation": record.validation,
        "peak_bytes": record.peak_bytes,
        "learning_rates": record.learning_rates,
    }


def restored_record(kept: TrainingInfo) -> TaskRecord:
    return TaskRecord(
        losses=kept["losses"],
        examples_seen=kept["examples_seen"],
        seconds=kept["seconds"],
        trainable_parameters=kept["trainable_parameters"],
        state_bytes=kept["state_bytes"],
        reshaped=kept["reshaped"],
        validation=kept["validation"],
        peak_bytes=kept["peak_bytes"],
        learning_rates=kept["learning_rates"],
    )
