"""The layer that `nullspace` trains."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from clforget import LayerWrapper


class Projected(LayerWrapper):
    """W + Q B A P while a task trains, and otherwise the layer alone. P and Q are fixed, and None stands for I."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__(layer)
        layer.weight.data = layer.weight.data.float()  # bf16 would round a merged update away
        outputs, inputs = self.matrix.shape
        self.A = nn.Parameter(layer.weight.new_empty(rank, inputs))
        self.B = nn.Parameter(layer.weight.new_empty(outputs, rank))
        self.start_afresh()

    def start_afresh(self) -> None:
        nn.init.kaiming_uniform_(self.A, a=math.sqrt(5))  # as LoRA does
        nn.init.zeros_(self.B)
        self.P: Tensor | None = None
        self.Q: Tensor | None = None
        self.active = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return self.layer(x)
        if self.convolves:
            return self.layer._conv_forward(x, self.weight + self.as_weight(self.delta()), self.layer.bias)
        QB, AP = self.factors()
        return self.layer(x) + linear(linear(x, AP), QB)

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.B if self.Q is None else self.Q @ self.B, self.A if self.P is None else self.A @ self.P

    def delta(self) -> Tensor:
        return torch.mm(*self.factors()) if self.active else torch.zeros_like(self.matrix)
