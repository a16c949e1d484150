"""The retention metrics for other people's training loops."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from clforget.errors import UserError, unknown
from clforget.tasks.metrics.retention import summarise


class Retention(torchmetrics.Metric):
    """Average, forgetting, transfer and robustness, from each task's and probe's scores after each task.

    Args:
        tasks: their names, in the order in which they are trained.
        probes: the names of what is only scored.
    """

    is_differentiable = False
    full_state_update = False

    sums: Tensor
    weights: Tensor

    def __init__(self, tasks: Sequence[str], probes: Sequence[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self.tasks, self.names = list(tasks), [*tasks, *probes]
        if len(set(self.names)) < len(self.names):
            raise UserError("every task and probe needs a name of its own.")
        for state in ("sums", "weights"):
            self.add_state(state, torch.zeros(len(self.names), len(self.tasks) + 1), dist_reduce_fx="sum")

    def update(self, scores: Mapping[str, float | Tensor], after: int, weight: float = 1.0) -> None:
        """`after` is the number of tasks that have been trained: 0 for the base model. Higher must be better."""
        if not 0 <= after <= len(self.tasks):
            raise UserError(f"after is a number of tasks, from 0 to {len(self.tasks)}.")
        for name in scores.keys() - set(self.names):
            raise unknown("task or probe", name, self.names)
        for name, score in scores.items():
            self.sums[self.names.index(name), after] += weight * score
            self.weights[self.names.index(name), after] += weight

    def compute(self) -> dict[str, Tensor]:
        """Over the tasks trained so far. A metric that lacks a score which it needs is left out."""
        trained = max(self.weights.any(0).nonzero().flatten().tolist(), default=0)
        rows = zip(self.sums[:, : trained + 1].tolist(), self.weights[:, : trained + 1].tolist(), strict=True)
        series = [[total / weight if weight else None for total, weight in zip(*row, strict=True)] for row in rows]
        found = summarise(series[:trained], series[len(self.tasks) :])
        return {name: self.sums.new_tensor(value) for name, value in found.items() if value is not None}
