"""The processes that `torchrun` starts to train one run together. Outside of it, the world size is 1."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _take_tensors

from clforget.errors import UserError

T = TypeVar("T")

#: The others wait while the main process plots, or waits for another command. torchrun ends them if it dies.
LONGEST_WAIT = timedelta(days=7)
#: Tensors are exchanged together up to this size, since an exchange copies them.
BUCKET_BYTES = 2**28

_together = ContextVar("together", default=False)


def under_torchrun() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def world_size() -> int:
    return dist.get_world_size() if _together.get() else 1


def rank() -> int:
    return dist.get_rank() if _together.get() else 0


def is_main_process() -> bool:
    """Whether this is the one process that writes."""
    return rank() == 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """A block that all of torchrun's processes go through in step."""
    if under_torchrun() and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=LONGEST_WAIT)
    with _distributed(under_torchrun()):
        yield


def existing_group() -> Any:
    """A block that the processes of a group which the user's script has made, if any, go through in step."""
    return _distributed(dist.is_available() and dist.is_initialized())


def single_process() -> Any:
    """A block in which this process does all the work itself."""
    return _distributed(False)


def run_on_main(work: Callable[[], T]) -> T:
    """The main process does the work, and all get its result or its error."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if is_main_process():
        try:
            with single_process():
                outcome[0] = work()
        except UserError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def shard(items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: world_size()]


def all_gather_dict(own: Mapping[Any, T]) -> dict[Any, T]:
    """The entries of all processes."""
    if world_size() == 1:
        return dict(own)
    parts: list[Any] = [None] * world_size()
    dist.all_gather_object(parts, own)
    return {key: value for part in parts for key, value in part.items()}


def all_reduce_sum(tensors: Sequence[Tensor], scale: float = 1.0) -> None:
    """Each becomes `scale` times its sum over the processes."""
    for bucket in _take_tensors(tensors, BUCKET_BYTES) if world_size() > 1 else ():
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        dist.all_reduce(flat)
        for tensor, total in zip(bucket, flat.mul_(scale).split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(total.view(tensor.shape))


def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    all_reduce_sum(tensors, 1 / world_size())


def broadcast_from_main(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors if world_size() > 1 else ():
        sent = tensor.detach().contiguous()
        dist.broadcast(sent, 0)
        tensor.detach().copy_(sent)


def gather_rows(own: Tensor, places: Tensor, count: int) -> Tensor:
    """All `count` rows, from each process's own at their `places`. A row at the place `count` is dropped.

    Every process goes on to compute the same loss, and the gradients are averaged. So the gradient of its own
    rows, which no other process has, is multiplied by their number.
    """
    mine = own.new_zeros(count + 1, *own.shape[1:]).index_copy(0, places, own)[:count]
    rows = mine.detach().clone()
    dist.all_reduce(rows)
    return rows + world_size() * (mine - mine.detach())


@contextmanager
def _distributed(wanted: bool) -> Iterator[None]:
    token = _together.set(wanted)
    try:
        yield
    finally:
        _together.reset(token)
