"""The kinds of task in a user's loop. They are ours, unless transformers' own loss differs from that."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from clforget.data.entity_tags import OUTSIDE
from clforget.kinds import KINDS, MultiLabelClassification, TokenClassification
from clforget.kinds.base import TaskKind
from clforget.tasks.task import Example


class Tagging(TokenClassification):
    """Any labels on tokens. A target lists those that its row has, with O first if the model has that."""

    def labels_in(self, target: Sequence[str]) -> Sequence[str]:
        return target

    def encode_target(self, example: Example, labels: Sequence[str]) -> list[list[int]]:
        outputs, unmarked = super().encode_target(example, labels)
        return [outputs, unmarked if OUTSIDE in labels else [0] * len(labels)]


@dataclass(frozen=True, kw_only=True)
class MeanOverLabels(MultiLabelClassification):
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return super().losses(logits, targets) / logits.shape[1]

    def log_likelihood(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -super().losses(logits, targets)


LIVE_KINDS: dict[str, TaskKind] = KINDS | {
    kind.name: kind
    for kind in (Tagging("token-classification", "text"), MeanOverLabels("multi-label-classification", "text"))
}
