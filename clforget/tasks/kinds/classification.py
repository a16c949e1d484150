"""One label an example, from a softmax over the head's outputs."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from clforget.tasks.kinds.base import Form, TaskKind


class Classification(TaskKind):
    has_labels = True
    default_metric = "accuracy"
    forms: ClassVar[tuple[Form, ...]] = ("label", "probabilities")

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets.long(), reduction="none")

    def uniform_losses(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1) - logits.mean(-1)

    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[str]:
        return [labels[index] for index in logits.argmax(-1).tolist()]

    def log_likelihood(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -self.losses(logits, targets)

    def sample(self, logits: Tensor) -> Tensor:
        return torch.multinomial(logits.detach().softmax(-1), 1).squeeze(-1)

    def fisher_terms(self, logits: Tensor) -> Tensor:
        # Σ p (∇ log p)² = Σ (∇ √p log p)², with √p held constant.
        return logits.detach().softmax(-1).sqrt() * logits.log_softmax(-1)

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        return (reference.softmax(-1) * (reference.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)
