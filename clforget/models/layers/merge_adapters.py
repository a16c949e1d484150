"""Merging adapters into the layers that they wrap.

PEFT's layers and a `LayerWrapper` say what they add. For any other wrapper, that is measured.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.fast.last_block import is_watched
from clforget.models.layers.target_modules import CONVOLUTIONS, is_transposed
from clforget.models.layers.wrapper import LayerWrapper
from clforget.models.shared_weights import fp32_copy
from clforget.utils.device import autocast_type

ROWS_AT_ONCE = 256


def adapted(backbone: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, Any, nn.Module]]:
    """Of `layers`, as they were before any adapter, those that now have one: path, layer, and what stands there."""
    for path, layer in layers.items():
        wrapper = backbone.get_submodule(path)
        if wrapper is not layer or any(name not in ("weight", "bias") for name, _ in layer.named_parameters()):
            yield path, layer, wrapper


@torch.no_grad()
def merge_into_layers(backbone: nn.Module, layers: Mapping[str, nn.Module], model: nn.Module) -> None:
    """Put `layers` back, with their adapters in their weights. In 16 bits, all of `model` goes to fp32 for that."""
    # All of them first, so that a refusal or a lack of memory leaves the adapters in place.
    merged = [(path, layer, merged_weight(layer, own).cpu()) for path, layer, own in adapted(backbone, layers)]
    if any(layer.weight.dtype in (torch.bfloat16, torch.float16) for _, layer, _ in merged):
        backbone.float()
        model.float()
    for path, layer, weight in merged:
        backbone.set_submodule(path, layer)
        layer.weight.copy_(weight)


@torch.no_grad()
def merged_weight(layer: Any, wrapper: Any) -> Tensor:
    """The fp32 weight with which `layer` alone computes what `wrapper` does."""
    with full_precision(layer.weight.device):
        if _is_from_peft(wrapper) and wrapper.base_layer is layer and getattr(layer, "groups", 1) == 1:
            merged = fp32_copy(wrapper)
            merged.merge()
            return merged.base_layer.weight.detach()
        if isinstance(wrapper, LayerWrapper) and wrapper.layer is layer and (delta := wrapper.delta()) is not None:
            return (layer.weight.float() + wrapper.as_weight(delta)).contiguous()
    matrix = effective_weight(wrapper, layer, whole=True)
    return matrix.T.contiguous() if is_transposed(layer) else matrix.view(layer.weight.shape)


def _is_from_peft(wrapper: nn.Module) -> bool:
    """A subclass, or a hook, may compute something that PEFT knows nothing of."""
    return type(wrapper).__module__.startswith("peft.tuners.") and not is_watched(wrapper)


def effective_weight(layer: nn.Module, original: nn.Module, *, whole: bool = False) -> Tensor:
    """The fp32 matrix [outputs, inputs] that `layer`, a copy or a wrapper of `original`, applies now.

    It is the Jacobian at zero, which no bias enters. A convolution's is laid out as `weight.flatten(1)`, so it
    leaves out whatever a wrapper reads from another group or from beyond the kernel, or with `whole` refuses it.
    The layer's hooks run.
    """
    weight: Any = original.weight
    if isinstance(original, CONVOLUTIONS):
        sizes, taps, position = _whole_patch(original)
        outputs, shape, groups = original.out_channels, (original.in_channels, *sizes), original.groups
    else:
        outputs, inputs = weight.shape if isinstance(original, nn.Linear) else reversed(weight.shape)
        shape, taps, position, groups = (inputs,), (), (), 1
    tensors = dict(chain(layer.named_parameters(), layer.named_buffers()))
    device = next(iter(tensors.values()), weight).device
    blocks = []
    with torch.inference_mode(False), torch.enable_grad(), full_precision(device):
        copies = {name: _fp32_copy(tensor) for name, tensor in tensors.items()}
        for rows in torch.arange(outputs, device=device).split(ROWS_AT_ONCE):
            # Each example of the batch yields one row, as the gradient of one output.
            examples = torch.arange(len(rows), device=device)
            x = torch.zeros(len(rows), *shape, device=device, requires_grad=True)
            y = torch.func.functional_call(layer, copies, (x,))
            (gradient,) = torch.autograd.grad(y[examples, rows, *position].sum(), x)
            by_group = gradient[:, :, *taps].reshape(len(rows), groups, -1)
            blocks.append(by_group[examples, rows // (outputs // groups)])
            if whole and blocks[-1].count_nonzero() != gradient.count_nonzero():
                raise UserError(
                    "this adapter mixes the groups of a convolution, so it cannot be merged. "
                    "Leave grouped convolutions out of its targets, or use vefa."
                )
    return torch.cat(blocks)


def _whole_patch(convolution: Any) -> tuple[tuple[int, ...], tuple[slice, ...], tuple[int, ...]]:
    """A small input's size, where in it the first patch without padding lies, and which output reads that patch."""
    sizes, taps, position = [], [], []
    for axis, stride in enumerate(convolution.stride):
        dilation = convolution.dilation[axis]
        span = dilation * (convolution.kernel_size[axis] - 1) + 1
        if isinstance(convolution.padding, str):
            padding = (span - 1) // 2 if convolution.padding == "same" else 0
        else:
            padding = convolution.padding[axis]
        start = -padding % stride
        sizes.append(max(start + span, padding + 1))  # reflection needs more input than padding
        taps.append(slice(start, start + span, dilation))
        position.append((start + padding) // stride)
    return tuple(sizes), tuple(taps), tuple(position)


def _fp32_copy(tensor: Tensor) -> Tensor:
    """Always a copy, since a tensor made in inference mode cannot take part in a gradient."""
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Autocast, and the TF32 that cuDNN uses by default, round a weight by more than a small update moves it."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.enabled, matmul.fp32_precision
    cudnn.enabled, matmul.fp32_precision = False, "ieee"
    try:
        with torch.autocast(autocast_type(device), enabled=False):
            yield
    finally:
        cudnn.enabled, matmul.fp32_precision = before
