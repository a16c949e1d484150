"""torch's `meta` device in the place of a GPU: it shows where a tensor on the CPU meets one that is not."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from clforget.utils.dry_run import call_key, tensors_in

META = torch.device("meta")
#: These take tensors on the CPU beside those on a GPU.
CROSSING = {"copy_", "_foreach_copy_", "index", "index_put", "index_put_", "_index_put_impl_"}


class LikeAGpu(TorchDispatchMode):
    """`meta` tensors have no values, so whatever is read from one is 1."""

    def __init__(self) -> None:
        super().__init__()
        self._outputs: dict[str, Any] = {}

    def __enter__(self) -> Self:
        """A weight that is moved to a GPU stays the same object, and by default one moved to `meta` does not."""
        self._swapped = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.__future__.set_swap_module_params_on_conversion(self._swapped)
        super().__exit__(*error)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        tensors = tensors_in([args, kwargs])
        if not any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        crosses = name in CROSSING and (name == "copy_" or tensors[0].is_meta)
        if not crosses and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise AssertionError(f"on a GPU, {name} would be given a tensor that is on the CPU. Move it to run.device")
        if name in ("_local_scalar_dense", "equal"):
            return name != "equal" and torch.ones((), dtype=args[0].dtype).item()
        if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if name == "copy_" and args[0].is_cpu:
            return args[0].fill_(1)
        if function.is_view or function._schema.is_mutable:
            return function(*args, **kwargs)
        # Finding an output's shape is slow, and the same question keeps coming.
        key = call_key(function, args, kwargs)
        if key not in self._outputs:
            self._outputs[key] = function(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), self._outputs[key])
