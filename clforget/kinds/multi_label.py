"""Any number of labels for a text, each from a sigmoid of its own."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from clforget.data.cells import lists_in
from clforget.data.labels import BETWEEN_TAGS
from clforget.data.table import Table
from clforget.kinds.several_labels import SeveralLabels
from clforget.options import option
from clforget.tasks.labels import label_key
from clforget.tasks.metrics.scores import MULTI_LABEL_F1_MACRO, Metric
from clforget.tasks.task import Example

if TYPE_CHECKING:
    from clforget.evaluation.predictor import Predictor
    from clforget.scenario.task_schema import TaskConfig

#: The target of an output that belongs to another task.
UNMARKED = -1
#: Lists of these that all have one length mark their labels by position.
FLAGS = {"0": False, "1": True, "false": False, "true": True}
QUOTED = re.compile(r"""(?:np\.\w+\()?(['"])(.*)\1\)?|np\.\w+\((.*)\)""")


def _unwrapped(labels: list[str]) -> list[str]:
    """Of a cell such as [a, b], ('a', 'b') or {a,b}, once it is split at its commas."""
    if labels == ["set()"]:
        return []
    if not labels or labels[0][:1] + labels[-1][-1:] not in ("[]", "()", "{}"):
        return labels
    inner = map(str.strip, "\0".join(labels)[1:-1].split("\0"))
    return [(found[2] or found[3] or "") if (found := QUOTED.fullmatch(label)) else label for label in inner]


@dataclass(frozen=True, kw_only=True)
class MultiLabelClassification(SeveralLabels):
    separator: str | None = option(None, "what parts the labels in a cell of text; None is any of , ; and |")
    threshold: float = option(0.5, "the probability above which a label is given", above=0, at_most=1)

    default_metric = "f1_micro"
    forms = ("labels",)

    @property
    def cache_key(self) -> Any:
        return [self.name, self.threshold]

    def metrics_for(self, config: TaskConfig, known: Mapping[str, Metric]) -> tuple[Metric, ...]:
        return super().metrics_for(config, {**known, MULTI_LABEL_F1_MACRO.name: MULTI_LABEL_F1_MACRO})

    def lists(self, table: Table, column: str) -> list[list[str]]:
        separator = re.escape(self.separator) if self.separator else BETWEEN_TAGS
        cells = [list(filter(None, _unwrapped(cell))) for cell in lists_in(table, column, separator)]
        lengths = {len(cell) for cell in cells if cell}
        if len(lengths) == 1 and min(lengths) > 1 and all(label_key(own) in FLAGS for cell in cells for own in cell):
            return [[str(place) for place, flag in enumerate(cell) if FLAGS[label_key(flag)]] for cell in cells]
        return cells

    def read_targets(self, table: Table, column: str) -> Sequence[Any]:
        return [tuple(sorted(set(cell))) for cell in self.lists(table, column)]

    def labels_in(self, target: Sequence[str]) -> Sequence[str]:
        return target

    def keep_classes(self, target: Sequence[str], classes: Collection[str]) -> tuple[str, ...]:
        return tuple(sorted({label for label in target if label in classes}))

    def encode_target(self, example: Example, labels: Sequence[str]) -> list[int]:
        marked = set(example.task.labels)
        return [int(label in example.target) if label in marked else UNMARKED for label in labels]

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        each = binary_cross_entropy_with_logits(logits, targets.clamp_min(0), reduction="none")
        return (each * (targets != UNMARKED)).sum(-1)

    def uniform_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.losses(logits, targets.where(targets == UNMARKED, 0.5))

    def sample(self, logits: Tensor) -> Tensor:
        return torch.bernoulli(logits.detach().sigmoid())

    def fisher_terms(self, logits: Tensor) -> Tensor:
        p = logits.detach().sigmoid()
        return (p * (1 - p)).sqrt() * logits

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        yes, no = (
            r.sigmoid() * (logsigmoid(r) - logsigmoid(z)) for z, r in ((logits, reference), (-logits, -reference))
        )
        return (yes + no).sum(-1)

    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[list[str]]:
        given = (logits.sigmoid() > self.threshold).tolist()
        return [sorted(label for label, is_given in zip(labels, row, strict=True) if is_given) for row in given]

    def predict_split(self, predictor: Predictor, form: str) -> list[Any] | None:
        predictions = super().predict_split(predictor, form)
        return None if predictions is None else self.of_own_classes(predictor, predictions)

    def configure_export(self, config: Any) -> None:
        config.problem_type = "multi_label_classification"

    def answer_code(self) -> str:
        return f"sorted(label for label, p in zip(labels, scores.sigmoid()) if p > {self.threshold})"

    def served_code(self) -> str:
        return f'{{"labels": {self.answer_code()}}}'
