"""Copies of the base model that share its memory. torch copies a weight only when something writes to it."""

import copy
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from clforget.models.quantized import QuantizedWeight, dequantized


def copy_on_write(
    module: nn.Module, device: torch.device, at_hand: Mapping[Tensor, Tensor] = MappingProxyType({})
) -> Any:
    """On another device than the CPU, it is an ordinary copy, but of the weights that are `at_hand` there."""

    def copied(weight: nn.Parameter) -> nn.Parameter:
        shares = device.type == "cpu" and not isinstance(weight, QuantizedWeight)
        return nn.Parameter(
            _lazy_clone(weight) if shares else at_hand.get(weight, weight).detach().to(device), weight.requires_grad
        )

    ordinary = [weight for weight in module.parameters() if type(weight) in (nn.Parameter, QuantizedWeight)]
    return copy.deepcopy(module, {id(weight): copied(weight) for weight in ordinary}).to(device)


def fp32_copy(module: nn.Module) -> Any:
    """With no weight quantized."""
    dense = {
        id(w): nn.Parameter(dequantized(w.detach()).to(torch.float32, copy=True), False) for w in module.parameters()
    }
    return copy.deepcopy(module, dense).float()


def is_shared(weight: Tensor) -> bool:
    """Whether it still has the base model's memory, and so its values."""
    return isinstance(weight, QuantizedWeight) or torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]


def same_values(one: Tensor, other: Tensor) -> bool:
    """On any devices, and in any dtypes."""
    if isinstance(one, QuantizedWeight) and isinstance(other, QuantizedWeight):
        return one.codes is other.codes
    return one.shape == other.shape and torch.equal(one.detach(), other.detach().to(one.device, one.dtype))


def bytes_of(weights: Iterable[Tensor]) -> int:
    return sum(weight.codes.nbytes if isinstance(weight, QuantizedWeight) else weight.nbytes for weight in weights)


def _lazy_clone(weight: nn.Parameter) -> Tensor:
    storage = weight.untyped_storage()
    if (
        not storage.resizable() or storage.nbytes() != weight.nbytes
    ):  # it is part of a mapped file, or of another weight
        weight.data = weight.data.clone()
    return torch._lazy_clone(weight.data)
