"""One number an example. Where a distribution is needed, it is a unit Gaussian around the output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from clforget.data.cells import is_total, numbers_in
from clforget.data.table import Row, Table
from clforget.kinds.base import TaskKind
from clforget.tasks import linear_probe
from clforget.tasks.task import Example, Task

if TYPE_CHECKING:
    from clforget.scenario.task_schema import TaskConfig


class Regression(TaskKind):
    default_metric = "pearson"
    forms = ("number",)

    def read_targets(self, table: Table, column: str) -> Sequence[float | None]:
        if self._overrides("parse_target", Regression):
            return super().read_targets(table, column)
        return numbers_in(table, column)

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        rows, inputs = super().read_rows(table, config, warn), table.columns[table.find(config.input_columns[0])]
        if rows and is_total(inputs[rows[-1].index_in_table], [row.target for row in rows]):
            warn(f"row {table.places[rows.pop().index_in_table]} is a total, and is left out")
        return rows

    def encode_target(self, example: Example, labels: Sequence[str]) -> float:
        return example.target

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0] - targets).square()

    def log_likelihood(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -self.losses(logits, targets) / 2

    def sample(self, logits: Tensor) -> Tensor:
        mean = logits[:, 0].detach()
        return mean + torch.randn_like(mean)

    def fisher_terms(self, logits: Tensor) -> Tensor:
        return logits

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        return self.losses(logits, reference[:, 0]) / 2

    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[float]:
        return logits[:, 0].tolist()

    def linear_probe(self, probe: Task, features: Tensor, queries: Tensor) -> list[Any]:
        return linear_probe.predict_numbers(features.numpy(), [row.target for row in probe.train], queries.numpy())

    def configure_export(self, config: Any) -> None:
        config.problem_type = "regression"

    def answer_code(self) -> str | None:
        return None if self._overrides("predict", Regression) else "scores.item()"

    def served_code(self) -> str | None:
        return None if self._overrides("predict", Regression) else '{"label": "value", "score": scores.item()}'
