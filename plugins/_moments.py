"""The second moments by which `nullspace` steers.

A narrow layer's M = Σ vvᵀ is kept whole. A wide one's is kept as M Ω for a fixed random Ω, beside its diagonal. Both
add up over batches and tasks, and give M ≈ U Uᵀ + D with D diagonal (Nyström's method; Tropp et al., 2017).
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

#: Multiplies a matrix, from the right, by a symmetric one.
Damper = Callable[[Tensor], Tensor]


def moments(v: Tensor, rank: int | None) -> Tensor:
    """Of the rows of `v`: a square matrix, or else a sketch whose last column is the diagonal."""
    width = v.shape[1]
    if rank is None or width <= rank + 1:
        return v.T @ v
    return torch.column_stack([v.T @ (v @ _test_matrix(width, min(rank, width // 3), v.device)), v.square().sum(0)])


def add_moments(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    """Each total gains E[vvᵀ] over the mean of its diagonal, so that all tasks count alike. `sums` is used up."""
    for name, moment in sums.items():
        diagonal = moment.diagonal() if _is_whole(moment) else moment[:, -1]
        moment /= diagonal.mean().clamp_min(1e-30)
        totals[name] = moment.add_(totals.get(name, 0))


def damper(moment: Tensor, damp: float) -> Damper:
    """(I + damp · M)⁻¹, scaled so that its singular values have a mean square of 1."""
    if _is_whole(moment):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(_identity(moment) + damp * moment.double()))
        P = (inverse * math.sqrt(len(inverse)) / inverse.norm()).float()
        return lambda matrix: matrix @ P
    U, D = _factors(moment.double())
    # By Woodbury's identity, the inverse is diag(E) − V Vᵀ.
    E, U = 1 / (1 + damp * D), math.sqrt(damp) * U
    root = torch.linalg.cholesky(_identity(U.T) + U.T @ (E[:, None] * U))
    V = torch.linalg.solve_triangular(root, U.T * E, upper=False).T
    squared_norm = E.square().sum() - 2 * (E * V.square().sum(1)).sum() + (V.T @ V).square().sum()
    scale = (len(E) / squared_norm).sqrt()
    E, V = (scale * E).float(), (scale.sqrt() * V).float()

    def damped(matrix: Tensor) -> Tensor:
        with torch.autocast("cuda" if matrix.is_cuda else "cpu", enabled=False):  # the two terms can nearly cancel
            return matrix * E - (matrix @ V) @ V.T

    return damped


def _factors(sketch: Tensor) -> tuple[Tensor, Tensor]:
    Y, diagonal = sketch[:, :-1], sketch[:, -1]
    core = _test_matrix(len(Y), Y.shape[1], Y.device).double().T @ Y
    values, axes = torch.linalg.eigh((core + core.T) / 2)
    U = Y @ (axes * values.rsqrt().where(values > 1e-6 * values[-1], 0))  # smaller ones are fp32's rounding
    return U, (diagonal - U.square().sum(1)).clamp_min(0)


@lru_cache(8)
def _test_matrix(width: int, rank: int, device: torch.device) -> Tensor:
    """Checkpoints depend on it, and NumPy promises that this generator never changes."""
    return torch.from_numpy(np.random.RandomState(0).standard_normal((width, rank))).float().to(device)


def _is_whole(moment: Tensor) -> bool:
    return moment.shape[0] == moment.shape[1]


def _identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), device=like.device)
