"""Dropout on a CPU. torch draws each number of a mask by itself, on one core, which takes a quarter of a step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from clforget.models.fast.segment_attention import SegmentMask
from clforget.models.fast.switch import patches_enabled

#: A rate is rounded to a multiple of one over this.
LEVELS = 2**16
#: In a narrower model, looking at every operation costs more than the masks do.
NARROWEST = 64


def _mask(shape: list[int], rate: float) -> Tensor:
    """Seeded from torch's generator, so that it follows the run's streams, and a recomputed layer gets it again."""
    count, dropped = int(np.prod(shape)), round(rate * LEVELS)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
    levels = torch.from_numpy(bits.view(np.int16)[:count]).view(shape)
    return levels.float().ge_(dropped - LEVELS // 2).mul_(LEVELS / (LEVELS - dropped))


# As an operation of torch's own, it counts as one wherever a step is inspected.
_library = torch.library.Library("clforget", "FRAGMENT")
_library.define("dropout_mask(int[] shape, float rate) -> Tensor")
_library.impl("dropout_mask", _mask, "CompositeExplicitAutograd")


def is_worth_it(backbone: nn.Module, width: int) -> bool:
    has_dropout = any(isinstance(layer, nn.Dropout) and layer.p for layer in backbone.modules())
    return patches_enabled() and width >= NARROWEST and has_dropout


class FastDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        quick = _QUICK.get(function)
        result = quick(*args, **kwargs or {}) if quick else None
        return function(*args, **kwargs or {}) if result is None else result


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    if not training or inplace or not 1 / LEVELS <= p <= 1 - 1 / LEVELS or x.dtype != torch.float32:
        return None
    return x * torch.ops.clforget.dropout_mask(x.shape, p)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """With dropout, torch's own has no fused form on a CPU either."""
    if not dropout_p or enable_gqa or (attn_mask is not None and attn_mask.dtype != torch.float32):
        return None
    if isinstance(attn_mask, SegmentMask):
        return attn_mask.attend(_any_attention, query, key, value, dropout_p=dropout_p, scale=scale)
    if is_causal:
        attn_mask = query.new_full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    weights = _dropout((scores if attn_mask is None else scores.add_(attn_mask)).softmax(-1), dropout_p)
    return None if weights is None else weights @ value


def _any_attention(*tensors: Tensor, **options: Any) -> Tensor:
    found = _attention(*tensors, **options)  # type: ignore[arg-type]
    return functional.scaled_dot_product_attention(*tensors, **options) if found is None else found  # type: ignore[arg-type]


_QUICK: dict[Any, Any] = {functional.dropout: _dropout, functional.scaled_dot_product_attention: _attention}
