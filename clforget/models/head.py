"""A head that can grow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clforget.tasks.labels import match_outputs
from clforget.tasks.task import VALUE


class Head(nn.Module):
    """All that follows the representation: a body, such as BERT's pooler, and one output a label.

    New labels get a block of their own rather than a wider layer, so a parameter never changes its name or
    shape, and what a strategy remembers about it stays valid.
    """

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.blocks = nn.ModuleList()
        self.labels: list[str] = []
        #: How many of its outputs came with the model. Data may call those by their positions.
        self.came_with = 0
        #: In a run that format 1 began, labels go by their names alone, and no reference shares the model's head.
        self.as_in_format_1 = False

    def outputs(self, labels: Sequence[str]) -> dict[str, int]:
        """The output for each of `labels` that it has."""
        return match_outputs(labels, self.labels, 0 if self.as_in_format_1 else self.came_with)

    def suits(self, labels: Sequence[str]) -> bool:
        """Whether it is of the sort that a task with these labels needs: one for labels or, with none, for a number."""
        return bool(labels) != (self.labels == [VALUE])

    def grow(self, labels: Sequence[str], block: nn.Module) -> None:
        self.labels += labels
        self.blocks.append(block)

    @torch.no_grad()
    def set_output_layer(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Give the linear `blocks` these values, which have a row for each of `labels`."""
        blocks: list[Any] = list(self.blocks)
        first = 0
        for block in blocks:
            outputs = slice(first, first := first + block.out_features)
            block.weight.copy_(weight[outputs])
            if block.bias is not None:
                block.bias.copy_(bias[outputs] if bias is not None else torch.zeros(()))

    def forward(self, representation: Tensor) -> Tensor:
        features = self.body(representation)
        return torch.cat([block(features) for block in self.blocks], dim=-1)
