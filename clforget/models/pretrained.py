"""The model as it came. Each run trains a copy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from clforget.models.head import Head
from clforget.tasks.task import Example


class Pretrained(ABC):
    """How to feed one model, what its heads read, and how they are made."""

    name: str
    backbone: nn.Module
    representation_size: int
    #: A hash of its weights and configuration.
    fingerprint: str
    #: The trained head that it came with, from which a shared head starts.
    own_head: Head | None = None

    def encode(self, inputs: Sequence[Any], max_length: int) -> Sequence[Any]:
        """The work on a data set's inputs that is done once, for all strategies."""
        return inputs

    def length(self, example: Example) -> int:
        """The size by which examples are sorted, when their order is free, so that batches need less padding."""
        return 0

    @abstractmethod
    def collate(self, inputs: Sequence[Any], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        """Encoded inputs as one batch, on the host."""

    @abstractmethod
    def represent(self, backbone: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """What a head reads, [examples, representation_size], from a copy of the backbone."""

    @abstractmethod
    def new_head(self) -> Head:
        """A head with no outputs yet."""

    @abstractmethod
    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        """The block with which a head answers `labels`."""
