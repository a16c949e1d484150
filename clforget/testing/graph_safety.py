"""Whether an update could be captured in a CUDA graph and replayed, as far as a CPU can show."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: Each of these makes the host wait for a value, or gives a shape that depends on one.
READING_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal"}
READING_METHODS = {"item", "tolist", "numpy", "cpu", "__repr__", "__format__", "__array__"}


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, list[Any]]] = []
        self.faults: list[str] = []
        #: Memory, by its address. Holding on to it keeps the addresses from being used again.
        self.made: dict[int, Tensor] = {}
        self.found: dict[int, Tensor] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.namespace == "profiler":
            return result
        name, leaves = function.overloadpacket.__name__, tree_leaves([args, kwargs])
        self.seen.append((name, [tuple(leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves]))
        if name in READING_OPERATIONS or (name == "index" and any(_is_mask(index) for index in args[1])):
            self.faults.append(f"it reads a value back from the device ({name})")
        if name == "lift_fresh" and args[0].ndim:
            self.faults.append("it makes a tensor from data on the host")
        self.found |= {address: tensor for address, tensor in _memory(leaves) if address not in self.made}
        self.made |= {address: tensor for address, tensor in _memory(tree_leaves(result)) if address not in self.found}
        return result


class _Methods(TorchFunctionMode):
    """On a CPU, some ways to read a tensor pass no operation."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__()
        self._faults = faults

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in READING_METHODS:
            self._faults.append(f"it reads a value back from the device ({name})")
        if name in ("tensor", "as_tensor") and (kwargs or {}).get("device") and not isinstance(args[0], Tensor):
            self._faults.append("it makes a tensor from data on the host")
        return function(*args, **kwargs or {})


def obstacles(updates: Sequence[Callable[[], Callable[[], Any]]]) -> list[str]:
    """Why the update cannot be replayed. Each of two `updates` does its work on the host, and returns the rest."""
    first, second = recordings = [_Operations() for _ in updates]
    for prepare, recording in zip(updates, recordings, strict=True):
        update = prepare()
        with recording, _Methods(recording.faults):
            update()
    faults = [*first.faults, *second.faults]
    if first.seen != second.seen:
        faults.append("its operations, or the numbers in them, change from one update to the next")
    if first.made.keys() & second.found.keys():
        faults.append("it keeps a new tensor for the next update, where it must change an old one in place")
    return list(dict.fromkeys(faults))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _memory(leaves: Sequence[Any]) -> Iterator[tuple[int, Tensor]]:
    return ((leaf.untyped_storage().data_ptr(), leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel())
