"""One number an example. Where a distribution is needed, it is a unit Gaussian around the output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clforget.tasks.kinds.base import TaskKind


class Regression(TaskKind):
    has_labels = False
    default_metric = "pearson"
    forms = ("number",)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0] - targets).square()

    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[float]:
        return logits[:, 0].tolist()

    def log_likelihood(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -self.losses(logits, targets) / 2

    def sample(self, logits: Tensor) -> Tensor:
        mean = logits[:, 0].detach()
        return mean + torch.randn_like(mean)

    def fisher_terms(self, logits: Tensor) -> Tensor:
        return logits

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        return self.losses(logits, reference[:, 0]) / 2
