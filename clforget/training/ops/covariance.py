"""Second moments of what a backbone's layers receive, and of the gradients at their outputs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from clforget.utils import distributed
from clforget.utils.rng import RngStream

T = TypeVar("T")


def own_chunks(items: Sequence[T], size: int, device: torch.device) -> Iterator[tuple[Sequence[T], RngStream]]:
    """This process's chunks, each with a random stream that does not depend on how many processes there are."""
    seed = int(torch.randint(2**31, ()))
    for start in distributed.shard(range(0, len(items), size)):
        yield items[start : start + size], RngStream(seed, start, device=device)


def add_products(sums: dict[str, Tensor], vectors: Iterable[tuple[str, Tensor]]) -> None:
    for name, v in vectors:
        if name not in sums:
            sums[name] = v.new_zeros(v.shape[1], v.shape[1])
        sums[name].addmm_(v.T, v)


def of_all_processes(sums: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """A process may have had no example that passes a layer."""
    sizes = distributed.all_gather_dict({name: len(total) for name, total in sums.items()})
    totals = {name: sums[name] if name in sums else torch.zeros(n, n, device=device) for name, n in sizes.items()}
    distributed.all_reduce_sum(list(totals.values()))
    return totals
