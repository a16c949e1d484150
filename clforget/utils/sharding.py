"""Tensors that FSDP2 shards over the processes. Any other tensor passes through these functions as it is."""

from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose class is slow to import


def local_shard(tensor: Any) -> Tensor:
    """It shares the tensor's memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """The whole of it. Every process must ask."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def placed_like(whole: Tensor, like: Any) -> Tensor:
    """`whole`, which every process has, on the device of `like` and sharded as that is."""
    if not is_sharded(like):
        return whole.to(like.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to(like.device)


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "reshard")]


def reshard(model: nn.Module) -> None:
    """After a pass without gradients, some modules still hold whole copies in the place of their weights."""
    for module in sharded_modules(model):
        module.reshard()
