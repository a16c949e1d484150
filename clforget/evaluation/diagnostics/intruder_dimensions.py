"""What fine-tuning did to one layer: intruder dimensions and damage, as the VeFA paper defines them."""

import math

import torch
from torch import Tensor, nn

from clforget.models.layers.inputs import as_rows
from clforget.models.layers.merge_adapters import full_precision
from clforget.models.layers.target_modules import CONVOLUTIONS

#: α: the share of Σσ² that the principal singular vectors hold.
PRINCIPAL_SHARE = 0.99
#: ε: an intruder has less than this of its squared length inside the pre-trained principal subspace.
INTRUDER_OVERLAP = 0.5


def principal_basis(weight: Tensor) -> Tensor:
    """[outputs, r]: the fewest left singular vectors that hold `PRINCIPAL_SHARE` of Σσ²."""
    return _principal(weight)[0]


def intruder_values(basis: Tensor, tuned_weight: Tensor) -> Tensor:
    """The singular values of the tuned weight's principal vectors that lie mostly outside span(basis)."""
    tuned, values = _principal(tuned_weight)
    with full_precision(tuned.device):
        overlaps = (basis.to(tuned).T @ tuned).square().sum(0)
    return values[overlaps < INTRUDER_OVERLAP]


def least_intrusion(weight: Tensor, intruders: Tensor) -> float:
    """Proposition 1's lower bound on the squared norm of the part of Δ outside the weight's principal subspace.

    The paper counts all of the tuned weight's principal vectors, but its proof holds for the intruders alone.
    """
    if not len(intruders):
        return 0.0
    outside_after = math.sqrt((1 - INTRUDER_OVERLAP) * len(intruders)) * float(intruders.min())
    outside_before = math.sqrt(1 - PRINCIPAL_SHARE) * float(weight.norm())
    return max(0.0, outside_after - outside_before) ** 2


def _principal(weight: Tensor) -> tuple[Tensor, Tensor]:
    vectors, values, _ = torch.linalg.svd(weight.detach().flatten(1).float(), full_matrices=False)
    power = values.cpu().double().square()
    held_before = power.cumsum(0) - power
    rank = int((held_before < PRINCIPAL_SHARE * power.sum()).sum())
    return vectors[:, :rank].contiguous(), values[:rank]


class Damage:
    """Tr(Δ Σ Δᵀ) with Σ = E[xxᵀ], taken as E‖Δx‖² so that Σ is formed only for a bound above 0."""

    def __init__(self, original: nn.Module, delta: Tensor, basis: Tensor, intrusion: float = 0.0) -> None:
        """`intrusion` is from `least_intrusion`."""
        self._original = original
        self._delta = delta.detach().float()
        self._basis = basis.detach().to(self._delta)
        self._count = 0
        self._total = 0.0
        self._intruder = 0.0
        # Each group of a convolution has a Σ of its own, which the proposition does not cover.
        self._intrusion = intrusion if getattr(original, "groups", 1) == 1 else 0.0
        self._moment: Tensor | float = 0.0

    def add(self, x: Tensor) -> None:
        """Take inputs as the layer received them. Each patch of a convolution counts as one."""
        with torch.no_grad(), full_precision(self._delta.device):
            changes = self._changes(x.to(self._delta))
            # A difference of two squared lengths would lose a small intruder part to rounding.
            outside = changes - changes @ self._basis @ self._basis.T
            self._total += float(changes.square().sum())
            self._intruder += float(outside.square().sum())
            if self._intrusion:
                rows = as_rows(self._original, x).double()
                self._moment = self._moment + rows.T @ rows
        self._count += len(changes)

    @property
    def total(self) -> float | None:
        return self._total / self._count if self._count else None

    @property
    def intruder(self) -> float | None:
        """The part of `total` outside span(basis)."""
        return self._intruder / self._count if self._count else None

    @property
    def intruder_bound(self) -> float:
        """What Proposition 1 says that `intruder` is at least."""
        if not isinstance(self._moment, Tensor):
            return 0.0
        return max(0.0, float(torch.linalg.eigvalsh(self._moment)[0])) / self._count * self._intrusion

    def _changes(self, x: Tensor) -> Tensor:
        """Δx, as [inputs seen, outputs]."""
        if not isinstance(self._original, CONVOLUTIONS):
            return x.reshape(-1, x.shape[-1]) @ self._delta.T
        kernel = self._delta.reshape(self._original.weight.shape)
        images = x.reshape(-1, *x.shape[1 - kernel.dim() :])
        # This pads, strides and groups as the layer does, without running the hook that may have called us.
        return self._original._conv_forward(images, kernel, None).movedim(1, -1).flatten(0, -2)
