"""What the adapters share: a module that stands in for one layer."""

from typing import Any

from torch import Tensor, nn


def transposed(layer: Any) -> bool:
    """GPT-2's linear layers store their weight as [inputs, outputs]."""
    return hasattr(layer, "nf")


def matrix(layer: Any) -> Tensor:
    """The weight as [outputs, inputs]. A convolution's inputs are its patches."""
    return layer.weight.T if transposed(layer) else layer.weight.flatten(1)


class Wrapper(nn.Module):
    """A frozen linear layer or convolution, and whatever a subclass computes around it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.convolves = layer.weight.ndim > 2
        shape: Any = (layer.out_channels, layer.in_channels) if self.convolves else matrix(layer).shape
        self.outputs, self.inputs = shape

    @property
    def weight(self) -> Tensor:
        """Models read this to learn the layer's dtype."""
        return self.layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    def across_features(self, module: nn.Module, x: Tensor) -> Tensor:
        """`module`, whose weights are in fp32, on each token's features or each pixel's channels."""
        axis = 1 if self.convolves else -1
        return module(x.movedim(axis, -1).float()).movedim(-1, axis).to(x.dtype)
