"""Second moments of what a backbone's layers receive, and of the gradients at their outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from clforget.utils import distributed
from clforget.utils.rng import RngStream

T = TypeVar("T")
#: From vectors, as rows, to a new tensor that adds up over them.
Statistic = Callable[[Tensor], Tensor]


def own_chunks(items: Sequence[T], size: int, device: torch.device) -> Iterator[tuple[Sequence[T], RngStream]]:
    """This process's chunks, each with a random stream that does not depend on how many processes there are."""
    seed = int(torch.randint(2**31, ()))
    for start in distributed.shard(range(0, len(items), size)):
        yield items[start : start + size], RngStream(seed, start, device=device)


def add_products(sums: dict[str, Tensor], vectors: Iterable[tuple[str, Tensor]], statistic: Statistic | None) -> None:
    for name, v in vectors:
        found = statistic(v) if statistic else v.T @ v
        sums[name] = found.add_(sums[name]) if name in sums else found


def of_all_processes(sums: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """A process may have had no example that passes a layer."""
    shapes = distributed.all_gather_dict({name: tuple(total.shape) for name, total in sums.items()})
    totals = {name: sums[name] if name in sums else torch.zeros(shape, device=device) for name, shape in shapes.items()}
    distributed.all_reduce_sum(list(totals.values()))
    return totals
