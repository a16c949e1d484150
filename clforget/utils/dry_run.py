"""Running torch code without its arithmetic, to count the memory that it would take.

An operation on large tensors only allocates its outputs. Nothing touches them, so the system lends no real memory.
Small tensors and indices are computed as usual, so the code takes the path of a real run on a CPU.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, finalize

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

#: In bytes.
LARGE = 2**16
COPIES = ("clone", "_lazy_clone", "_to_copy")


class DryRun(TorchDispatchMode):
    """`live` and `peak` are the bytes of the tensors that were made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._counted: WeakSet[Any] = WeakSet()
        self._contents: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._numbers = count()
        self._outputs: dict[str, Any] = {}

    def content(self, tensor: Tensor) -> tuple[int, Any, int]:
        """Equal for a tensor and its copies, until one of them is written to."""
        storage = tensor.untyped_storage()
        return self._contents.setdefault(storage, next(self._numbers)), tensor.storage_offset(), tensor.numel()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        inputs = tensors_in([args, kwargs])
        if any(type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ for tensor in inputs):
            return NotImplemented  # a quantized weight, which comes back as plain tensors
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        written = list(written_by(function, args, kwargs))
        if name == "_lazy_clone" or not any(map(_is_large, inputs)):
            result = function(*args, **kwargs) if inputs else self._made(function, args, kwargs)
        elif written:
            result = (written[0] if len(written) == 1 else tuple(written)) if function._schema.returns else None
        else:
            result = self._skipped(function, args, kwargs)
        for tensor in written:
            self._contents.pop(tensor.untyped_storage(), None)
        source = args[1] if name == "copy_" else args[0] if name in COPIES else None
        if isinstance(source, Tensor) and source.untyped_storage().nbytes() == source.nbytes:
            self._contents[result.untyped_storage()] = self.content(source)[0]
        for tensor in [*written, *(tensors_in(result) if name != "_lazy_clone" else ())]:
            self._count(tensor.untyped_storage())
        return result

    def _made(self, function: Any, args: Any, kwargs: Any) -> Any:
        """From no tensor, as by `zeros`."""
        if kwargs.get("device") == torch.device("cpu"):
            shape = function(*args, **kwargs | {"device": "meta", "pin_memory": False})
            if _is_large(shape):
                return _allocated(shape)
        return function(*args, **kwargs)

    def _skipped(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function.overloadpacket.__name__
        if name in ("equal", "_local_scalar_dense"):
            return self.content(args[0]) == self.content(args[1]) if name == "equal" else 0.0
        key = call_key(function, args, kwargs)
        if key not in self._outputs:
            args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            self._outputs[key] = function(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return tree_map_only(Tensor, _allocated, self._outputs[key])

    def _count(self, storage: Any) -> None:
        if storage not in self._counted and storage.device.type == "cpu":
            self._counted.add(storage)
            self.live += (size := storage.nbytes())
            self.peak = max(self.peak, self.live)
            finalize(storage, self._freed, size)

    def _freed(self, size: int) -> None:
        self.live -= size


def is_dry_run() -> bool:
    return any(isinstance(mode, DryRun) for mode in _get_current_dispatch_mode_stack())


def written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The arguments that one of torch's operations changes."""
    for position, argument in enumerate(function._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tensors_in(args[position] if position < len(args) else kwargs.get(argument.name))


def call_key(function: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Equal for calls whose outputs have the same shapes."""
    return repr([function, tree_map_only(Tensor, lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs))])


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_large(tensor: Tensor) -> bool:
    """Quantized weights are bytes. A small view of a large tensor has no values either."""
    has_values = tensor.is_floating_point() or (tensor.element_size() == 1 and tensor.dtype != torch.bool)
    return has_values and tensor.untyped_storage().nbytes() > LARGE


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocated(like: Tensor) -> Tensor:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return tensor if _is_large(tensor) else tensor.zero_()
