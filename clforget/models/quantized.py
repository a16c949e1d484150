"""Frozen weights in 4 or 8 bits, by bitsandbytes.

A layer stays an ordinary one, whose weight has its usual shape and dtype and is dequantized whenever it is used. So
every adapter and diagnostic works on it unchanged, and an export has exactly the values that were scored.
"""

import threading
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from clforget.errors import UserError
from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.layers.target_modules import is_transposed
from clforget.utils.dry_run import is_dry_run
from clforget.utils.extras import require

Quantization = Literal["4bit", "8bit"]
#: NF4 has a scale for each block of this many numbers.
BLOCK = 64
#: On a CPU, quantizing takes 64 bytes a number, so it is done in pieces that stay in the cache.
PIECE = 2**16
CANNOT_TRAIN = "quantized weights cannot train. Join an adapter such as lora, or remove model.quantize."


class _Codes:
    """A matrix's codes and their scales. They are copied to a device once, for all runs."""

    def __init__(self, weight: Tensor, bits: Quantization, scratch: threading.local) -> None:
        functional = import_bitsandbytes().functional
        self.shape, self.dtype, self._bits, self._scratch = weight.shape, weight.dtype, bits, scratch
        if bits == "8bit":
            codes, scales, _ = functional.int8_vectorwise_quant(weight.cpu())  # the GPU's kernel takes only fp16
        else:
            pieces = weight.reshape(-1).split(weight.numel() if weight.is_cuda or is_dry_run() else PIECE)
            found = [functional.quantize_4bit(piece, blocksize=BLOCK, quant_type="nf4") for piece in pieces]
            codes, scales = torch.cat([part for part, _ in found]), torch.cat([state.absmax for _, state in found])
        self._copies = {torch.device("cpu"): (codes.cpu(), scales.cpu())}
        self.nbytes = codes.nbytes + scales.nbytes

    def values(self, device: torch.device, rows: slice = slice(None)) -> Tensor:
        if device not in self._copies:
            codes, scales = self._copies[torch.device("cpu")]
            self._copies[device] = codes.to(device), scales.to(device)
        codes, scales = (part.view(self.shape[0], -1)[rows] for part in self._copies[device])
        if self._bits == "8bit":
            return torch.ops.bitsandbytes.int8_vectorwise_dequant(codes, scales.flatten()).to(self.dtype)
        shape = len(codes), self.shape[1]
        return torch.ops.bitsandbytes.dequantize_4bit(
            codes.view(-1, 1), scales.flatten(), BLOCK, "nf4", shape, self.dtype
        )

    def borrowed(self, dtype: torch.dtype) -> Tensor:
        """On the CPU, in memory that the next layer uses again. New blocks for each would fragment the heap."""
        size, step = self.shape.numel() * dtype.itemsize, max(1, 16 * PIECE // self.shape[1])
        if len(getattr(self._scratch, "memory", ())) < size:
            self._scratch.memory = torch.empty(size, dtype=torch.uint8)
        matrix = self._scratch.memory[:size].view(dtype).view(self.shape)
        for start in range(0, len(matrix), step):
            matrix[start : start + step] = self.values(matrix.device, slice(start, start + step))
        return matrix


class QuantizedWeight(Tensor):
    """Transposing or casting it costs nothing, so autograd keeps it, and not its values, for the backward pass."""

    codes: _Codes
    transposed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, codes: _Codes, dtype: torch.dtype, device: torch.device, transposed: bool = False) -> Any:
        step = -1 if transposed else 1
        shape, strides = codes.shape[::step], (codes.shape[1], 1)[::step]
        weight = Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=device)
        weight.codes, weight.transposed = codes, transposed
        return weight

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in ("detach", "alias", "t", "_to_copy"):
            (own,) = args
            dtype, device = kwargs.get("dtype") or own.dtype, kwargs.get("device") or own.device
            return cls(own.codes, dtype, device, own.transposed != (name == "t"))
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise UserError(CANNOT_TRAIN)
        if name in ("mm", "addmm") and isinstance(last := args[-1], cls) and last.is_cpu and not is_dry_run():
            matrix = last.codes.borrowed(last.dtype)
            args = (*args[:-1], matrix.T if last.transposed else matrix)
        args, kwargs = tree_map_only(cls, dequantized, (args, kwargs))
        return function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        same = QuantizedWeight(self.codes, self.dtype, self.device, self.transposed)
        return nn.Parameter(same, self.requires_grad) if isinstance(self, nn.Parameter) else same


def dequantized(weight: Tensor) -> Tensor:
    """Any other tensor is returned as it is."""
    if not isinstance(weight, QuantizedWeight):
        return weight
    values = weight.codes.values(weight.device).to(weight.dtype)
    return values.T if weight.transposed else values


def quantize(layers: Iterable[Any], bits: Quantization, device: torch.device) -> None:
    """In place, one layer at a time. The work is done on `device`."""
    require("quantize")
    scratch = threading.local()
    for layer in layers:
        weight = layer.weight.detach().T if is_transposed(layer) else layer.weight.detach()
        if bits == "8bit" or weight.shape[1] % BLOCK == 0:  # bitsandbytes' kernels take only whole blocks in a row
            codes = _Codes(weight.contiguous().to(device), bits, scratch)
            layer.weight = nn.Parameter(QuantizedWeight(codes, weight.dtype, weight.device, is_transposed(layer)))
