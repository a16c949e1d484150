"""Attention within each of several texts that share one row, with no mask over the pairs of their tokens."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from clforget.models.text.packing import block_mask

METADATA = ("__get__", "dim", "size", "is_floating_point", "get_device")


class SegmentMask(Tensor):
    """Stands for `block_mask`. `scaled_dot_product_attention` goes text by text, and any other use makes the mask."""

    segments: Tensor
    lengths: Sequence[int]
    causal: bool

    @classmethod
    def of(cls, segments: Tensor, lengths: Sequence[int], dtype: torch.dtype, *, causal: bool) -> "SegmentMask":
        width = segments.shape[1]
        mask = torch.empty((), dtype=dtype, device=segments.device).expand(1, 1, width, width).as_subclass(cls)
        mask.segments, mask.lengths, mask.causal = segments, lengths, causal
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is functional.scaled_dot_product_attention and len(args) == 3:
            return kwargs.pop("attn_mask").attend(function, *args, **kwargs)
        if getattr(function, "__name__", "") in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        args, kwargs = tree_map_only(cls, lambda m: block_mask(m.segments, m.dtype, causal=m.causal), (args, kwargs))
        return function(*args, **kwargs)

    def attend(
        self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        """The tensors are [1, heads, tokens, size]."""
        options["is_causal"] = self.causal
        if query.is_cuda and not options.get("dropout_p") and _varlen_agrees(value.dtype, value.shape[-1], self.causal):
            return _varlen(query.to(value.dtype), key.to(value.dtype), value, self.lengths, options)
        texts = zip(*(part.split(list(self.lengths), dim=2) for part in (query, key, value)), strict=True)
        # Joined in the layout that the model wants next, so that it need not copy them again.
        return torch.cat([attention(*text, **options).transpose(1, 2) for text in texts], dim=1).transpose(1, 2)


def _varlen(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], options: dict[str, Any]) -> Tensor:
    """One flash kernel for all the texts."""
    from torch.nn.attention.varlen import varlen_attn

    ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(query.device)
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    window = (-1, 0 if options["is_causal"] else -1)
    joined: Any = varlen_attn(
        q, k, v, ends, ends, max(lengths), max(lengths), scale=options.get("scale"), window_size=window
    )
    return joined.transpose(0, 1)[None]


@cache
def _varlen_agrees(dtype: torch.dtype, size: int, causal: bool) -> bool:
    """The kernel needs a recent GPU, 16 bits and a small head, and its arguments differ between releases of torch."""
    lengths, generator = (5, 11), torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, sum(lengths), size, generator=generator).to("cuda", dtype).unbind()
    segments = torch.repeat_interleave(torch.tensor(lengths))[None].cuda()
    expected = functional.scaled_dot_product_attention(q, k, v, block_mask(segments, dtype, causal=causal))
    try:
        found = _varlen(q, k, v, lengths, {"is_causal": causal})
    except (RuntimeError, TypeError, ImportError):
        return False
    return bool((found - expected).norm() <= 2e-2 * expected.norm())
