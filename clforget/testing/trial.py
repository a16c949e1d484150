"""A short run on a tiny model, for a test to look into."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from clforget.errors import unknown
from clforget.evaluation.scoring import predict
from clforget.kinds import KINDS, TASK_KINDS
from clforget.kinds.base import TaskKind
from clforget.plugin_system.plugin_checks import check_combination
from clforget.strategy import Strategy
from clforget.tasks.config import TrainSettings
from clforget.tasks.task import SELF
from clforget.testing.tiny_models import model_for, task_for
from clforget.training.check_can_act import check_can_act
from clforget.training.learner import Learner, TaskRecord
from clforget.training.run import Run
from clforget.utils.option_validation import checked_options
from clforget.utils.rng import CPU

Heads = Literal["per-task", "shared"]


class Trial:
    """What `train` returns."""

    def __init__(
        self,
        strategies: Sequence[Strategy],
        kind: TaskKind,
        tasks: int,
        heads: Heads,
        settings: dict[str, Any],
        device: torch.device = CPU,
    ) -> None:
        #: The copies that run, in the order given.
        self.strategies: list[Any] = [replace(strategy) for strategy in strategies]  # type: ignore[type-var]
        #: Each update's loss terms, by name.
        self.losses: list[dict[str, float]] = []
        check_combination(self.strategies)
        self._tasks = [task_for(kind, number, heads, settings) for number in range(tasks)]
        names = [name for strategy in strategies for name in strategy.references if name != SELF]
        references = [task_for(kind, tasks, "per-task", settings) for _ in names]
        for reference, name in zip(references, names, strict=True):
            reference.name = name
        self._learner = Learner(model_for(kind), self.strategies, 0, device, references)
        for task in self._tasks:
            self._learner.check_task(task)
        check_can_act(self._learner, self._tasks)

    @property
    def run(self) -> Run:
        return self._learner.run

    def _learn_next(self) -> TaskRecord:
        record = self._learner.learn(self._tasks[len(self.run.tasks)])
        self.losses += record.losses
        return record

    def _finish(self) -> "Trial":
        while len(self.run.tasks) < len(self._tasks):
            self._learn_next()
        return self

    def _predictions(self) -> list[Any]:
        return [predict(self._learner, task, task.test, probe=False) for task in self.run.tasks]


def train(
    *strategies: Strategy,
    kind: str | TaskKind = "text-classification",
    tasks: int = 2,
    heads: Heads = "per-task",
    **settings: Any,
) -> Trial:
    """Take copies of `strategies`, joined, through tasks of 8 examples each. `settings` are keys of `train`."""
    if isinstance(kind, str) and kind not in TASK_KINDS:
        raise unknown("kind", kind, TASK_KINDS)
    checked = checked_options(TrainSettings, settings, "train setting")
    return Trial(strategies, KINDS[kind] if isinstance(kind, str) else kind, tasks, heads, checked)._finish()
