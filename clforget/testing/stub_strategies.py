"""Strategies to join with the one under test. Between them, they do to a run what the usual ones do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clforget.hookspecs import hookimpl
from clforget.strategy import Strategy
from clforget.tasks.task import Example
from clforget.training.run import Run
from clforget.training.step import Step


class _Scaled(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x * self.scale)


class SomeAdapter(Strategy):
    """Freezes the backbone, and wraps some of its layers."""

    name = "some_adapter"
    selects_weights = True

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        run.backbone.requires_grad_(False)
        for path, layer in run.target_layers().items():
            run.backbone.set_submodule(path, _Scaled(layer))


class SomeRegulariser(Strategy):
    """Mixes tasks in a batch, adds a term, and runs a pass of its own."""

    name = "some_regulariser"

    @hookimpl
    def batch_examples(self, run: Run, examples: Sequence[Example]) -> list[Example]:
        return [*examples, run.tasks[0].train[0]]

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor]:
        return {self.name: 1e-2 * step.representation.square().mean()}

    @hookimpl
    def after_backward(self, step: Step) -> None:
        step.backward(0.1 * step.forward().loss)
