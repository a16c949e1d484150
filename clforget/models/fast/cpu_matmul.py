"""Matrix products on AMD's CPUs, where MKL, which torch calls, is slower than oneDNN, which torch also ships.

The choice is made below autograd, so it serves backward passes too, and every way of differentiating still works.
It goes by the CPU and the shapes, never by a timing, so that a rerun rounds the same.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from clforget.models.fast.switch import patches_enabled

#: With fewer multiplications than this, oneDNN's longer set-up costs more than it saves.
SMALLEST = 2**21

_wanted = ContextVar("quick products", default=False)


@contextmanager
def fast_matmul(device: torch.device) -> Iterator[None]:
    """Outside this block, and in other threads, products are torch's own."""
    wanted = patches_enabled() and device.type == "cpu" and bool(torch.backends.mkldnn.enabled) and suits_this_cpu()
    token = _wanted.set(wanted)
    try:
        with _KERNELS if wanted else nullcontext():
            yield
    finally:
        _wanted.reset(token)


class _Kernels:
    """torch keeps one kernel for the whole process, so ours are in place only while some thread is in a block."""

    def __init__(self) -> None:
        self._lock, self._blocks = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._library = _registered()
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._library._destroy()


_KERNELS = _Kernels()


def suits_this_cpu() -> bool:
    cpu = torch.cpu.get_capabilities()
    return cpu["cpu_name"].startswith("AMD") and cpu.get("avx512_f", False) and torch.backends.mkldnn.is_available()


def _registered() -> torch.library.Library:
    torch_mm, torch_addmm = (torch.library.get_kernel(name, "CPU") for name in ("aten::mm", "aten::addmm"))

    def mm(keys: Any, left: Tensor, right: Tensor) -> Tensor:
        return _product(left, right) if _gains(left, right) else torch_mm.call_boxed(keys, left, right)

    def addmm(keys: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Tensor:
        if _gains(left, right) and not factors and bias.shape == right.shape[1:] and bias.dtype == right.dtype:
            return _product(left, right, bias.contiguous())
        return torch_addmm.call_boxed(keys, bias, left, right, **factors)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        library.impl("mm", mm, "CPU", with_keyset=True)
        library.impl("addmm", addmm, "CPU", with_keyset=True)
    return library


def _gains(left: Tensor, right: Tensor) -> bool:
    """A transposed `left`, as in a weight's gradient, is copied first, which pays if the product is larger."""
    return (
        _wanted.get()
        and left.ndim == right.ndim == 2
        and left.shape[0] * right.numel() >= SMALLEST
        and left.shape[1] == right.shape[0]
        and left.dtype == right.dtype == torch.float32
        and (left.is_contiguous() or left.shape[1] <= right.shape[1])
        and (right.is_contiguous() or right.T.is_contiguous())
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left.contiguous(), _readable(right).T, bias, "none", [], "")


def _readable(matrix: Tensor) -> Tensor:
    """oneDNN asks for memory that it may write to, so torch would copy a weight that is shared with the base model."""
    if not torch._C._is_cow_tensor(matrix):  # type: ignore[attr-defined]
        return matrix
    if not hasattr(matrix, "const_data_ptr"):  # before torch had it, the copy at least does not last
        return matrix.clone()
    memory = torch._C._construct_storage_from_data_pointer(matrix.const_data_ptr(), matrix.device, matrix.nbytes)
    return matrix.new_empty(0).set_(memory, 0, matrix.shape, matrix.stride())
