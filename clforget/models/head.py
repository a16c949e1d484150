"""A head that can grow."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

#: The name of a regression head's only output.
VALUE = "value"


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

    def grow(self, labels: Sequence[str], block: nn.Module) -> None:
        self.labels += labels
        self.blocks.append(block)

    def forward(self, representation: Tensor) -> Tensor:
        features = self.body(representation)
        return torch.cat([block(features) for block in self.blocks], dim=-1)
