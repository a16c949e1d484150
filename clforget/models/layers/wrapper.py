"""The base class of adapters that stand in for one layer."""

from typing import Any

from torch import Tensor, nn

from clforget.models.layers.target_modules import is_transposed
from clforget.models.quantized import QuantizedWeight


class LayerWrapper(nn.Module):
    """A frozen linear layer or convolution, and whatever a subclass's `forward` computes around it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.convolves = layer.weight.ndim > 2
        shape: Any = (layer.out_channels, layer.in_channels) if self.convolves else self.matrix.shape
        self.outputs, self.inputs = shape

    @property
    def weight(self) -> Tensor:
        """Models read this to learn the layer's dtype."""
        return self.layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    @property
    def is_quantized(self) -> bool:
        """If so, the weight can be read as usual, and cannot be changed."""
        return isinstance(self.weight, QuantizedWeight)

    @property
    def matrix(self) -> Tensor:
        """The layer's weight as [outputs, inputs]. A convolution's inputs are its patches."""
        return self.weight.t() if is_transposed(self.layer) else self.weight.flatten(1)

    def as_weight(self, matrix: Tensor) -> Tensor:
        """The reverse of `matrix`."""
        return matrix.T if is_transposed(self.layer) else matrix.reshape(self.weight.shape)

    def delta(self) -> Tensor | None:
        """What merging adds to `matrix`. With None, that is worked out from `forward`, which is slower."""
        return None

    def across_features(self, module: nn.Module, x: Tensor) -> Tensor:
        """`module`, whose weights are in fp32, on each token's features or each pixel's channels."""
        axis = 1 if self.convolves else -1
        return module(x.movedim(axis, -1).float()).movedim(-1, axis).to(x.dtype)
