"""Orthogonal subspace fine-tuning (Nayak et al., 2025).

Before each task, a weight is split by its SVD into W = W_high + U diag(S) V. The leading directions, W_high, are
frozen. U, S and V train, with the gradients of U and V projected away from the frozen directions.

It changes the model's own weights, so it cannot be used with `quantize`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clforget import LayerWrapper, Run, Strategy, UserError, hookimpl, option


class Decomposed(LayerWrapper):
    def __init__(self, layer: Any, frozen_share: float) -> None:
        super().__init__(layer)
        (outputs, inputs), device = self.matrix.shape, layer.weight.device
        self.frozen = int(frozen_share * min(outputs, inputs))
        rank = min(outputs, inputs) - self.frozen
        shapes = (outputs, rank), (rank,), (rank, inputs)
        self.U, self.S, self.V = (nn.Parameter(torch.zeros(shape, device=device)) for shape in shapes)
        self.high: tuple[Tensor, Tensor, Tensor] | None = None

    @torch.no_grad()
    def decompose(self) -> None:
        (U, S, V), k = torch.linalg.svd(self.matrix.float(), full_matrices=False), self.frozen
        for own, low in ((self.U, U[:, k:]), (self.S, S[k:]), (self.V, V[k:])):
            own.copy_(low)
        self.high = self.matrix - self.low(), U[:, :k].clone(), V[:k].clone()

    def low(self) -> Tensor:
        return (self.U * self.S) @ self.V

    def forward(self, x: Tensor) -> Tensor:
        if self.high is None:
            return self.layer(x)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            matrix = self.high[0] + self.low()
        if self.convolves:
            return self.layer._conv_forward(x, self.as_weight(matrix), self.bias)
        return nn.functional.linear(x, matrix, self.bias)

    def delta(self) -> Tensor:
        return self.low() if self.high is None else self.high[0] + self.low() - self.matrix

    @torch.no_grad()
    def project_gradients(self) -> None:
        if self.high is not None and self.U.grad is not None and self.V.grad is not None:
            _, U, V = self.high
            self.U.grad -= U @ (U.T @ self.U.grad)
            self.V.grad -= (self.V.grad @ V.T) @ V

    @torch.no_grad()
    def merge(self) -> None:
        self.weight.data = self.weight.float() + self.as_weight(self.delta())
        self.high = None
        torch._foreach_zero_([self.U, self.S, self.V])


class OSF(Strategy):
    """Freeze each matrix's leading singular directions, and train the rest."""

    name = "osf"
    checkpoint_version = 1
    replayable = True
    selects_weights = True
    resets_weights = True

    frozen_share: float = option(
        0.5, "of each matrix's singular directions", at_least=0, at_most=0.99, search=(0.3, 0.95)
    )
    targets: list[str] | str | None = option("all", 'layer names, or "all"; None is query and value')
    lr: float = option(2e-4, "learning rate of U, S and V", at_least=0, search=(2e-5, 2e-3))

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        run.backbone.requires_grad_(False)
        self.layers = {
            path: Decomposed(layer, self.frozen_share) for path, layer in run.target_layers(self.targets).items()
        }
        for path, layer in self.layers.items():
            if layer.is_quantized:
                raise UserError("it changes the model's own weights, and quantized ones cannot train.")
            run.backbone.set_submodule(path, layer)
            run.set_rate([layer.U, layer.S, layer.V], lr=self.lr, weight_decay=0.0)

    @hookimpl
    def before_task(self) -> None:
        for layer in self.layers.values():
            layer.decompose()

    @hookimpl
    def before_update(self) -> None:
        for layer in self.layers.values():
            layer.project_gradients()

    @hookimpl
    def after_task(self) -> None:
        for layer in self.layers.values():
            layer.merge()


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(OSF)
