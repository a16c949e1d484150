"""One label an example, from a softmax over the head's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from clforget.data.cells import names_in
from clforget.data.labels import check_labels, one_spelling
from clforget.data.table import Table
from clforget.kinds.softmax import SoftmaxKind
from clforget.tasks import linear_probe
from clforget.tasks.task import Example, Task

if TYPE_CHECKING:
    from clforget.data.rows import Splits
    from clforget.evaluation.predictor import Predictor
    from clforget.scenario.task_schema import TaskConfig


class Classification(SoftmaxKind):
    default_metric = "accuracy"
    forms = ("label", "probabilities")

    def keys_not_inherited(self, defaults: Mapping[str, Any], entry: Mapping[str, Any]) -> set[str]:
        return set()

    def check(self, config: TaskConfig) -> None:
        self._check_inputs(config)

    def read_targets(self, table: Table, column: str) -> Sequence[str | None]:
        if self._overrides("parse_target", Classification):
            return super().read_targets(table, column)
        return names_in(table, column)

    def labels_in(self, target: str) -> Sequence[str]:
        return (target,)

    def after_reading(self, splits: Splits, config: TaskConfig) -> Splits:
        return one_spelling(super().after_reading(splits, config))

    def check_rows(self, splits: Splits) -> None:
        check_labels(splits)

    def encode_target(self, example: Example, labels: Sequence[str]) -> int:
        return labels.index(example.target)

    def predict_split(self, predictor: Predictor, form: str) -> list[Any] | None:
        if form != "probabilities" or (labels := predictor.labels()) is None:
            return super().predict_split(predictor, form)
        probabilities = predictor.logits()[:, : len(labels)].double().softmax(1)
        return [dict(zip(labels, row, strict=True)) for row in probabilities.tolist()]

    def linear_probe(self, probe: Task, features: Tensor, queries: Tensor) -> list[Any]:
        return linear_probe.predict_labels(features.numpy(), [row.target for row in probe.train], queries.numpy())

    def answer_code(self) -> str | None:
        return None if self._overrides("predict", Classification) else "labels[scores.argmax()]"

    def served_code(self) -> str | None:
        if self._overrides("predict", Classification):
            return None
        return '{"label": labels[scores.argmax()], "score": scores.softmax(-1).max().item()}'
