"""The second moments by which `nullspace` steers."""

import math

import torch
from torch import Tensor


def add_moments(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    """Each total gains E[vvᵀ] over the mean of its diagonal, so that all tasks count alike."""
    for name, moment in sums.items():
        totals[name] = totals.get(name, 0) + moment / moment.diagonal().mean().clamp_min(1e-30)


def damper(moments: Tensor, damp: float) -> Tensor:
    """(I + damp · moments)⁻¹, scaled so that its singular values have a mean square of 1."""
    identity = torch.eye(len(moments), device=moments.device)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(identity + damp * moments.double()))
    return (inverse * math.sqrt(len(inverse)) / inverse.norm()).float()
