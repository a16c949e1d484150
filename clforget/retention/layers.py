"""What fine-tuning did to one layer: intruder dimensions and damage, as the VeFA paper defines them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from clforget.models.targets import CONVOLUTIONS

#: α: the share of Σσ² that the principal singular vectors hold.
PRINCIPAL_SHARE = 0.99
#: ε: an intruder has less than this of its squared length inside the pre-trained principal subspace.
INTRUDER_OVERLAP = 0.5
ROWS_AT_ONCE = 256


def effective_weight(layer: nn.Module, original: nn.Module) -> Tensor:
    """The fp32 matrix [outputs, inputs] that `layer`, a copy or a wrapper of `original`, applies now.

    It is the Jacobian at zero, which no bias enters. A convolution's is laid out as `weight.flatten(1)`, so it
    leaves out whatever a wrapper reads from another group or from beyond the kernel. The layer's hooks run.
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
    with torch.inference_mode(False), torch.enable_grad(), _full_precision(device):
        copies = {name: _fp32_copy(tensor) for name, tensor in tensors.items()}
        for rows in torch.arange(outputs, device=device).split(ROWS_AT_ONCE):
            # Each example of the batch yields one row, as the gradient of one output.
            examples = torch.arange(len(rows), device=device)
            x = torch.zeros(len(rows), *shape, device=device, requires_grad=True)
            y = torch.func.functional_call(layer, copies, (x,))
            (gradient,) = torch.autograd.grad(y[examples, rows, *position].sum(), x)
            by_group = gradient[:, :, *taps].reshape(len(rows), groups, -1)
            blocks.append(by_group[examples, rows // (outputs // groups)])
    return torch.cat(blocks)


def principal_basis(weight: Tensor) -> Tensor:
    """[outputs, r]: the fewest left singular vectors that hold `PRINCIPAL_SHARE` of Σσ²."""
    vectors, values, _ = torch.linalg.svd(weight.detach().flatten(1).float(), full_matrices=False)
    power = values.cpu().double().square()
    held_before = power.cumsum(0) - power
    return vectors[:, : int((held_before < PRINCIPAL_SHARE * power.sum()).sum())].contiguous()


def count_intruders(basis: Tensor, tuned_weight: Tensor) -> int:
    """How many of the tuned weight's principal vectors lie mostly outside span(basis)."""
    tuned = principal_basis(tuned_weight)
    with _full_precision(tuned.device):
        overlaps = (basis.to(tuned).T @ tuned).square().sum(0)
    return int((overlaps < INTRUDER_OVERLAP).sum())


class Damage:
    """Tr(Δ Σ Δᵀ) with Σ = E[xxᵀ], taken as E‖Δx‖² so that Σ is never formed."""

    def __init__(self, original: nn.Module, delta: Tensor, basis: Tensor) -> None:
        self._original = original
        self._delta = delta.detach().float()
        self._basis = basis.detach().to(self._delta)
        self._count = 0
        self._total = 0.0
        self._intruder = 0.0

    def add(self, x: Tensor) -> None:
        """Take inputs as the layer received them. Each patch of a convolution counts as one."""
        with torch.no_grad(), _full_precision(self._delta.device):
            changes = self._changes(x.to(self._delta))
            # A difference of two squared lengths would lose a small intruder part to rounding.
            outside = changes - changes @ self._basis @ self._basis.T
            self._total += float(changes.square().sum())
            self._intruder += float(outside.square().sum())
        self._count += len(changes)

    @property
    def total(self) -> float | None:
        return self._total / self._count if self._count else None

    @property
    def intruder(self) -> float | None:
        """The part of `total` outside span(basis)."""
        return self._intruder / self._count if self._count else None

    def _changes(self, x: Tensor) -> Tensor:
        """Δx, as [inputs seen, outputs]."""
        if not isinstance(self._original, CONVOLUTIONS):
            return x.reshape(-1, x.shape[-1]) @ self._delta.T
        kernel = self._delta.reshape(self._original.weight.shape)
        images = x.reshape(-1, *x.shape[1 - kernel.dim() :])
        # This pads, strides and groups as the layer does, without running the hook that may have called us.
        return self._original._conv_forward(images, kernel, None).movedim(1, -1).flatten(0, -2)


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
def _full_precision(device: torch.device) -> Iterator[None]:
    """Autocast, and the TF32 that cuDNN uses by default, round a weight by more than a small update moves it."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.enabled, matmul.fp32_precision
    cudnn.enabled, matmul.fp32_precision = False, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        cudnn.enabled, matmul.fp32_precision = before
