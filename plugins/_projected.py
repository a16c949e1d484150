"""The layer that `nullspace` trains."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from clforget import LayerWrapper

from ._moments import Damper


class Projected(LayerWrapper):
    """W + U V, and while a task trains + Q B A P. U V holds the earlier tasks' updates, and None stands for I."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__(layer)
        (outputs, inputs), device = self.matrix.shape, layer.weight.device
        self.A = nn.Parameter(torch.empty(rank, inputs, device=device))
        self.B = nn.Parameter(torch.empty(outputs, rank, device=device))
        self.U, self.V = nn.Buffer(self.B.new_zeros(outputs, 0)), nn.Buffer(self.A.new_zeros(0, inputs))
        self.start_afresh()

    def start_afresh(self) -> None:
        nn.init.kaiming_uniform_(self.A, a=math.sqrt(5))  # as LoRA does
        nn.init.zeros_(self.B)
        self.P: Damper | None = None
        self.Q: Damper | None = None
        self.active = False

    def forward(self, x: Tensor) -> Tensor:
        if self.convolves and self.active:
            return self.layer._conv_forward(x, self.weight + self.as_weight(self.delta()), self.layer.bias)
        y = self.layer(x) + linear(linear(x, self.V), self.U) if len(self.V) else self.layer(x)
        if not self.active:
            return y
        QB, AP = self.factors()
        return y + linear(linear(x, AP), QB)

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.B if self.Q is None else self.Q(self.B.T).T, self.A if self.P is None else self.P(self.A)

    def delta(self) -> Tensor:
        return self.U @ self.V + torch.mm(*self.factors()) if self.active else self.U @ self.V

    @torch.no_grad()
    def keep_update(self) -> None:
        """W stays the base model's for as long as the factors are much smaller than a copy of it would be."""
        QB, AP = self.factors()
        U, V = torch.cat([self.U, QB], 1), torch.cat([self.V, AP])
        if not self.is_quantized and (self.convolves or 2 * (U.numel() + V.numel()) > self.weight.numel()):
            self.weight.data = self.weight.float() + self.as_weight(U @ V)  # bf16 would round the update away
            U, V = U[:, :0].clone(), V[:0].clone()
        self.U.data, self.V.data = U, V
        self.start_afresh()
