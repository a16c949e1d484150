"""A task without its rows: what a checkpoint keeps of it, so that its model can be rebuilt when the files are gone."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NoReturn, SupportsIndex

from clforget.errors import UserError
from clforget.kinds.base import TaskKind
from clforget.tasks.config import TrainSettings
from clforget.tasks.metrics.scores import Metric
from clforget.tasks.task import Example, Task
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


def outline(task: Task) -> dict[str, Any]:
    return {
        "name": task.name,
        "kind": task.kind.name,
        "kind_keys": task.kind_keys,
        "metric": task.metrics[0].name,
        "head": task.head,
        "labels": task.labels,
        "class_prompts": task.class_prompts,
        "has_task_id": task.has_task_id,
        "settings": asdict(task.settings),
        "mean_target_tokens": task.mean_target_tokens,
        "white_levels": task.white_levels,
        "rows": task.fingerprints["train"],
    }


def from_outline(kept: Mapping[str, Any], kinds: Mapping[str, TaskKind], metrics: Mapping[str, Metric]) -> Task:
    kind, keys = kinds[kept["kind"]], kept.get("kind_keys", {})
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
        white_levels=kept.get("white_levels", {}),
        kind_keys=keys,
        mean_target_tokens=kept["mean_target_tokens"],
    )
