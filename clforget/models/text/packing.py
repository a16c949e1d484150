"""Laying texts out in the rows of a batch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from clforget.tasks.task import TEACHER_LOGITS, TEACHER_TOKENS

#: A batch with a longer text than this is bound by arithmetic. It takes neither a dense mask nor a CUDA graph.
LONG_TEXT = 256
#: With few shapes wanted, widths are multiples of this, and several rows are even in number.
WIDTH_BUCKET = 128
#: The same for rows of one text.
PADDED_BUCKET = 16
#: Target tokens are filled up to a multiple of this, or by at most a quarter.
TARGET_BUCKET = 64
#: The width at which attention costs a token about as much as the rest of a layer does.
ATTENTION_PARITY = 384


class Layout(NamedTuple):
    rows: int
    width: int
    #: Where each text begins, counted through the flattened batch.
    starts: list[int]


def lay_out(lengths: Sequence[int], *, pack: bool, few_shapes: bool) -> Layout:
    return packed(lengths, few_shapes=few_shapes) if pack else padded(lengths, PADDED_BUCKET if few_shapes else 1)


def end_to_end(lengths: Sequence[int]) -> Layout:
    """One row without padding, unless the texts fill a row each."""
    return padded(lengths) if min(lengths) == max(lengths) else Layout(1, sum(lengths), [0, *accumulate(lengths[:-1])])


def padded(lengths: Sequence[int], bucket: int = 1) -> Layout:
    width = -(-max(lengths) // bucket) * bucket
    return Layout(len(lengths), width, [row * width for row in range(len(lengths))])


def packed(lengths: Sequence[int], *, few_shapes: bool) -> Layout:
    """Several texts a row. A GPU gains most from shapes that recur, and a CPU from the least arithmetic."""
    longest = max(lengths)
    if few_shapes:
        layout = _first_fit(lengths, -(-longest // WIDTH_BUCKET) * WIDTH_BUCKET)
        return layout._replace(rows=layout.rows + layout.rows % 2 * (len(lengths) > 1))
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


def within(lengths: Sequence[int]) -> np.ndarray:
    """For all texts' tokens end to end, each one's position in its text."""
    return np.arange(sum(lengths)) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def joined(parts: Sequence[np.ndarray | int], lengths: Sequence[int]) -> np.ndarray:
    """End to end. A number stands for each of its text's tokens."""
    if not any(getattr(part, "ndim", 0) for part in parts):
        return np.repeat(np.array(parts), lengths)
    return np.concatenate([p if np.ndim(p) else np.full(n, p) for p, n in zip(parts, lengths, strict=True)])


def fill(layout: Layout, lengths: Sequence[int], values: np.ndarray, padding: int = 0) -> np.ndarray:
    """[rows, width], with the `values` of all texts' tokens in their places."""
    grid = np.full(layout.rows * layout.width, padding, dtype=np.int64)
    grid[np.repeat(layout.starts, lengths) + within(lengths)] = values
    return grid.reshape(layout.rows, layout.width)


def segments(layout: Layout, lengths: Sequence[int]) -> np.ndarray:
    """Each token's text, counted from 1, and 0 for padding."""
    return fill(layout, lengths, np.repeat(np.arange(1, len(lengths) + 1), lengths))


def with_bucketed_targets(inputs: dict[str, Tensor], examples: int) -> dict[str, Tensor]:
    """Target tokens that are there only to fill up belong to an example past the last."""
    count = len(inputs["reads"])
    bucket = max(TARGET_BUCKET, 2 ** (count.bit_length() - 3))
    fillers = {"reads": 0, "target_ids": 0, "choices": 0, "owners": examples}
    fillers |= {name: 0 for name in (TEACHER_TOKENS, TEACHER_LOGITS) if name in inputs}
    return inputs | {
        name: pad(inputs[name], (0, 0) * (inputs[name].ndim - 1) + (0, -count % bucket), value=value)
        for name, value in fillers.items()
    }


def block_mask(queries: Tensor, dtype: torch.dtype, *, keys: Tensor | None = None, causal: bool = False) -> Tensor:
    """From segments, the mask [rows, 1, queries, keys] that keeps each token's attention inside its own.

    It is additive, because eager attention would add a boolean one to the scores as ones and zeros.
    """
    apart = queries[:, None, :, None] != (queries if keys is None else keys)[:, None, None, :]
    if causal:
        apart |= torch.ones_like(apart[0, 0]).triu(1)
    return torch.zeros_like(apart, dtype=dtype).masked_fill_(apart, torch.finfo(dtype).min)
