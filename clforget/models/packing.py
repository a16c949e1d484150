"""Laying texts out in the rows of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: With few shapes wanted, widths are multiples of this, and rows are even in number.
WIDTH_BUCKET = 128
#: The width at which attention costs a token about as much as the rest of a layer does.
ATTENTION_PARITY = 1024


class Layout(NamedTuple):
    rows: int
    width: int
    #: Where each text begins, counted through the flattened batch.
    starts: list[int]


def padded(lengths: Sequence[int]) -> Layout:
    width = max(lengths)
    return Layout(len(lengths), width, [row * width for row in range(len(lengths))])


def packed(lengths: Sequence[int], *, few_shapes: bool) -> Layout:
    """Several texts a row. A GPU gains most from shapes that recur, and a CPU from the least arithmetic."""
    longest = max(lengths)
    if few_shapes:
        layout = _first_fit(lengths, -(-longest // WIDTH_BUCKET) * WIDTH_BUCKET)
        return layout._replace(rows=layout.rows + layout.rows % 2)
    widths = range(longest, 2 * longest + 1, max(1, longest // 8))
    layouts = (_first_fit(lengths, width) for width in widths)
    return min(layouts, key=lambda layout: layout.rows * layout.width * (ATTENTION_PARITY + layout.width))


def _first_fit(lengths: Sequence[int], width: int) -> Layout:
    used: list[int] = []
    starts = [0] * len(lengths)
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        row = next((row for row, taken in enumerate(used) if taken + lengths[text] <= width), len(used))
        if row == len(used):
            used.append(0)
        starts[text] = row * width + used[row]
        used[row] += lengths[text]
    return Layout(len(used), width, starts)


def block_mask(segments: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask, [rows, 1, width, width], that keeps each token's attention inside its own segment.

    It is additive, because eager attention would add a boolean one to the scores as ones and zeros.
    """
    apart = segments[:, None, :, None] != segments[:, None, None, :]
    return torch.zeros_like(apart, dtype=dtype).masked_fill_(apart, torch.finfo(dtype).min)
