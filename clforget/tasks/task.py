"""Tasks, examples and batches as the loop and the strategies see them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from clforget.tasks.kind import TaskKind
from clforget.tasks.settings import TrainSettings

SHARED_HEAD = "shared"


@dataclass(eq=False)
class Task:
    """A task or a probe, encoded for one model."""

    name: str
    kind: TaskKind
    #: The name of the head that answers it; None for a probe that fits its own.
    head: str | None
    #: The labels of its training examples; none in regression.
    labels: tuple[str, ...] = ()
    settings: TrainSettings = field(default_factory=TrainSettings)
    metrics: tuple[str, ...] = ()
    train: list[Example] = field(default_factory=list, repr=False)
    validation: list[Example] = field(default_factory=list, repr=False)
    test: list[Example] = field(default_factory=list, repr=False)
    #: A hash of each split's rows.
    fingerprints: dict[str, str] = field(default_factory=dict, repr=False)

    def examples(self, inputs: Sequence[Any], targets: Sequence[Any], ids: Sequence[str]) -> list[Example]:
        pairs = enumerate(zip(ids, targets, strict=True))
        return [Example(self, id_, target, inputs, index) for index, (id_, target) in pairs]


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    """A row of a task. It only points at its input, so a list of images costs no memory until it is read."""

    task: Task = field(repr=False)
    id: str
    #: A label's name, or a number in regression.
    target: Any
    _inputs: Sequence[Any] = field(repr=False)
    _index: int = field(repr=False)

    @property
    def input(self) -> Any:
        return self._inputs[self._index]


@dataclass(frozen=True)
class Batch:
    """Examples as tensors on the run's device. All but `inputs` have one entry an example, packed or not."""

    inputs: dict[str, Tensor]
    #: The head's output for each example's label, or the number to predict.
    targets: Tensor
    #: Equal where two examples have the same label of the same head. Regression examples all differ.
    classes: Tensor
    #: The heads that answer this batch, and each example's position among them.
    heads: tuple[tuple[str, TaskKind], ...]
    head_index: Tensor

    def __len__(self) -> int:
        return len(self.targets)
