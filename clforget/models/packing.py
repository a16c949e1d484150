"""Laying texts out in the rows of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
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


def lay_out(lengths: Sequence[int], *, pack: bool, few_shapes: bool) -> Layout:
    return packed(lengths, few_shapes=few_shapes) if pack else padded(lengths)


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


def fill(layout: Layout, texts: Sequence[np.ndarray], padding: int = 0) -> np.ndarray:
    """[rows, width], with each text's values in its place."""
    grid = np.full(layout.rows * layout.width, padding, dtype=np.int64)
    for start, values in zip(layout.starts, texts, strict=True):
        grid[start : start + len(values)] = values
    return grid.reshape(layout.rows, layout.width)


def segments(layout: Layout, lengths: Sequence[int]) -> np.ndarray:
    """Each token's text, counted from 1, and 0 for padding."""
    return fill(layout, [np.full(length, number) for number, length in enumerate(lengths, 1)])


def block_mask(queries: Tensor, dtype: torch.dtype, *, keys: Tensor | None = None, causal: bool = False) -> Tensor:
    """From segments, the mask [rows, 1, queries, keys] that keeps each token's attention inside its own.

    It is additive, because eager attention would add a boolean one to the scores as ones and zeros.
    """
    apart = queries[:, None, :, None] != (queries if keys is None else keys)[:, None, None, :]
    if causal:
        apart |= torch.ones_like(apart[0, 0]).triu(1)
    return torch.zeros_like(apart, dtype=dtype).masked_fill_(apart, torch.finfo(dtype).min)
