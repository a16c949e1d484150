"""What fine-tuning did to one layer: intruder dimensions and damage, as the VeFA paper defines them."""

import torch
from torch import Tensor, nn

from clforget.models.merging import full_precision
from clforget.models.targets import CONVOLUTIONS

#: α: the share of Σσ² that the principal singular vectors hold.
PRINCIPAL_SHARE = 0.99
#: ε: an intruder has less than this of its squared length inside the pre-trained principal subspace.
INTRUDER_OVERLAP = 0.5


def principal_basis(weight: Tensor) -> Tensor:
    """[outputs, r]: the fewest left singular vectors that hold `PRINCIPAL_SHARE` of Σσ²."""
    vectors, values, _ = torch.linalg.svd(weight.detach().flatten(1).float(), full_matrices=False)
    power = values.cpu().double().square()
    held_before = power.cumsum(0) - power
    return vectors[:, : int((held_before < PRINCIPAL_SHARE * power.sum()).sum())].contiguous()


def count_intruders(basis: Tensor, tuned_weight: Tensor) -> int:
    """How many of the tuned weight's principal vectors lie mostly outside span(basis)."""
    tuned = principal_basis(tuned_weight)
    with full_precision(tuned.device):
        overlaps = (basis.to(tuned).T @ tuned).square().sum(0)
    return int((overlaps < INTRUDER_OVERLAP).sum())


class Damage:
    """Tr(Δ Σ Δᵀ) with Σ = E[xxᵀ], taken as E‖Δx‖² so that Σ is never formed."""

    def __init__(self, original: nn.Module, delta: Tensor, basis: Tensor) -> None:
        self._original = original
        self._delta = delta.detach().float()
        self._basis = basis.detach().to(self._delta)
        self._count = 0
        self._total = 0.0
        self._intruder = 0.0

    def add(self, x: Tensor) -> None:
        """Take inputs as the layer received them. Each patch of a convolution counts as one."""
        with torch.no_grad(), full_precision(self._delta.device):
            changes = self._changes(x.to(self._delta))
            # A difference of two squared lengths would lose a small intruder part to rounding.
            outside = changes - changes @ self._basis @ self._basis.T
            self._total += float(changes.square().sum())
            self._intruder += float(outside.square().sum())
        self._count += len(changes)

    @property
    def total(self) -> float | None:
        return self._total / self._count if self._count else None

    @property
    def intruder(self) -> float | None:
        """The part of `total` outside span(basis)."""
        return self._intruder / self._count if self._count else None

    def _changes(self, x: Tensor) -> Tensor:
        """Δx, as [inputs seen, outputs]."""
        if not isinstance(self._original, CONVOLUTIONS):
            return x.reshape(-1, x.shape[-1]) @ self._delta.T
        kernel = self._delta.reshape(self._original.weight.shape)
        images = x.reshape(-1, *x.shape[1 - kernel.dim() :])
        # This pads, strides and groups as the layer does, without running the hook that may have called us.
        return self._original._conv_forward(images, kernel, None).movedim(1, -1).flatten(0, -2)
