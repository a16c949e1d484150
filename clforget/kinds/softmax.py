"""The loss of the kinds that choose one answer a row: cross-entropy under a softmax."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from clforget.kinds.base import TaskKind
from clforget.tasks.task import ABSENT


class SoftmaxKind(TaskKind):
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets.long(), reduction="none")

    def uniform_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        present = logits > ABSENT
        return logits.logsumexp(-1) - logits.where(present, 0).sum(-1) / present.sum(-1)

    def sample(self, logits: Tensor) -> Tensor:
        return torch.multinomial(logits.detach().softmax(-1), 1).squeeze(-1)

    def fisher_terms(self, logits: Tensor) -> Tensor:
        # Σ p (∇ log p)² = Σ (∇ √p log p)², with √p held constant.
        return logits.detach().softmax(-1).sqrt() * logits.log_softmax(-1)

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        return (reference.softmax(-1) * (reference.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)

    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[str]:
        return [labels[index] for index in logits.argmax(-1).tolist()]
