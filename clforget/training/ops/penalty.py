"""Norms and quadratic penalties over all weights, which are bound by memory and not by arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from clforget.utils import distributed
from clforget.utils.sharding import is_sharded, local_shard

#: Pieces of this many numbers stay in a CPU's cache from one operation to the next.
PIECE = 2**20

#: For each importance: its version, and its rows that are not all 0, if they are few.
_rows_that_matter = WeakIdKeyDictionary()


@torch.no_grad()
def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors[0].is_cpu:
        return torch.nn.utils.get_total_norm(tensors)
    return torch.stack([flat @ flat for flat in map(torch.flatten, tensors)]).sum().sqrt()  # a norm uses one core


@torch.no_grad()
def pull_towards(
    weights: Sequence[Tensor], anchors: Sequence[Tensor], importances: Sequence[Tensor] | None, scale: float
) -> Tensor:
    """Add `scale` Ω (θ − θ*) to each weight's gradient. Returns Σ Ω (θ − θ*)²."""
    gradients: list[Any] = [weight.grad for weight in weights]
    if not is_sharded(weights[0]):
        return _pull_all(gradients, weights, anchors, importances, scale)
    shards = [list(map(local_shard, tensors)) for tensors in (gradients, weights, anchors, importances or ())]
    distance = _pull_all(shards[0], shards[1], shards[2], shards[3] or None, scale)
    distributed.all_reduce_sum([distance])
    return distance


def _pull_all(
    gradients: list[Tensor],
    weights: Sequence[Tensor],
    anchors: Sequence[Tensor],
    importances: Sequence[Tensor] | None,
    scale: float,
) -> Tensor:
    if not weights[0].is_cpu:
        drift = torch._foreach_sub(list(weights), list(anchors))
        pull = drift if importances is None else torch._foreach_mul(drift, list(importances))
        torch._foreach_add_(gradients, pull, alpha=scale)
        torch._foreach_mul_(drift, pull)
        return torch.stack(torch._foreach_norm(drift, 1)).sum()
    distances = []
    for tensors in zip(gradients, weights, anchors, *([importances] if importances else []), strict=True):
        whole = torch.atleast_1d(torch.broadcast_tensors(*tensors))
        if importances and (few := _few_rows(tensors[3], tensors[1])) is not None:
            picked = [tensor.index_select(0, few) for tensor in whole]
            distances.append(_pull(scale, *picked))
            whole[0].index_copy_(0, few, picked[0])
            continue
        rows = max(1, PIECE // whole[0].shape[1:].numel())
        distances += [_pull(scale, *pieces) for pieces in zip(*(tensor.split(rows) for tensor in whole), strict=True)]
    return torch.stack(distances).sum()


def _pull(scale: float, gradient: Tensor, weight: Tensor, anchor: Tensor, importance: Tensor | None = None) -> Tensor:
    moved = weight - anchor
    if importance is None:
        gradient.add_(moved, alpha=scale)
        return moved.flatten() @ moved.flatten()
    gradient.addcmul_(moved, importance, value=scale)
    return moved.mul_(moved).flatten() @ importance.flatten().to(moved.dtype)


def _few_rows(importance: Tensor, weight: Tensor) -> Tensor | None:
    """Half of a small model is its vocabulary, and a word that a task never had is of no importance to it."""
    if importance.shape != weight.shape or importance.ndim != 2 or importance.numel() <= PIECE:
        return None
    if _rows_that_matter.get(importance, [None])[0] != importance._version:
        rows = importance.any(1).nonzero()[:, 0]
        _rows_that_matter[importance] = importance._version, rows if len(rows) < len(importance) / 3 else None
    return _rows_that_matter[importance][1]
