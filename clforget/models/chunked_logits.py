"""Logits over a vocabulary, made for a few tokens at a time. All at once, they can take more memory than the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

#: The logits in a chunk. A batch with no more than this has them all made at once.
CHUNK = 2**25
#: Where the head trains, each chunk adds a gradient as large as the head, so chunks are this many times as large.
TRAINED_HEAD_FACTOR = 4


@dataclass(frozen=True)
class ChunkedLogits:
    """softcap · tanh((hidden @ weightᵀ + bias) / softcap), computed in `dtype` and given in fp32."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    softcap: float | None
    dtype: torch.dtype

    @cached_property
    def whole(self) -> Tensor:
        with torch.enable_grad():  # the first to ask may be a hook that has it off
            return self.of(self.hidden)

    @property
    def head_trains(self) -> bool:
        return self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)

    def of(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        logits = torch.nn.functional.linear(hidden.to(self.dtype), self.weight.to(self.dtype), bias)
        return (logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap).float()

    def detach(self) -> "ChunkedLogits":
        bias = None if self.bias is None else self.bias.detach()
        return replace(self, hidden=self.hidden.detach(), weight=self.weight.detach(), bias=bias)


Logits = Tensor | ChunkedLogits


def whole(logits: Logits) -> Tensor:
    return logits.whole if isinstance(logits, ChunkedLogits) else logits


def map_rows(function: Callable[..., Tensor], first: Logits, *others: Logits) -> Tensor:
    """`function` of all the arguments' rows. It gives one value a row, which depends on that row alone."""
    if not isinstance(first, ChunkedLogits) or "whole" in vars(first):
        return function(whole(first), *map(whole, others))
    # A frozen head is cast once. One that trains is cast in each chunk, so that its gradient adds up in fp32.
    parts = [
        replace(part, weight=part.weight.to(part.dtype))
        if isinstance(part, ChunkedLogits) and not part.head_trains
        else part
        for part in (first, *others)
    ]

    def of_chunk(*chunks: Tensor) -> Tensor:
        pairs = zip(parts, chunks, strict=True)
        return function(*(part.of(chunk) if isinstance(part, ChunkedLogits) else chunk for part, chunk in pairs))

    rows = [part.hidden if isinstance(part, ChunkedLogits) else part for part in parts]
    size = max(1, CHUNK // len(first.weight))
    heads_train = any(isinstance(part, ChunkedLogits) and part.head_trains for part in parts)
    if not torch.is_grad_enabled() or not (heads_train or any(own.requires_grad for own in rows)):
        return torch.cat([of_chunk(*chunks) for chunks in _split(rows, size)])
    if heads_train or any(own.requires_grad for own in rows[1:]):
        larger = _split(rows, size * TRAINED_HEAD_FACTOR)
        return torch.cat([checkpoint(of_chunk, *chunks, use_reentrant=False) for chunks in larger])
    return _GradientAtOnce.apply(of_chunk, size, *rows)


class _GradientAtOnce(torch.autograd.Function):
    """Under a frozen head, a row's gradient is as small as its hidden state. It is kept, and no logit is made twice."""

    @staticmethod
    def forward(context: Any, of_chunk: Callable[..., Tensor], size: int, *rows: Tensor) -> Tensor:
        values: list[Tensor] = []
        gradients: list[Tensor] = []
        for hidden, *others in _split(list(rows), size):
            with torch.enable_grad():
                found = of_chunk(hidden := hidden.detach().requires_grad_(), *others)
                gradients += torch.autograd.grad(found.sum(), hidden) if found.requires_grad else [0 * hidden.detach()]
            values.append(found.detach())
        context.save_for_backward(torch.cat(gradients))
        context.others = len(rows) - 1
        return torch.cat(values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, weights: Tensor) -> Any:
        (gradients,) = context.saved_tensors
        return None, None, (gradients * weights[:, None]).to(gradients.dtype), *[None] * context.others


def _split(rows: list[Tensor], size: int) -> list[tuple[Tensor, ...]]:
    return list(zip(*(own.split(size) for own in rows), strict=True))
