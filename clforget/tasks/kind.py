"""The interface of a task kind: how a head's outputs become losses and predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor


@dataclass(frozen=True)
class TaskKind(ABC):
    """Methods take `logits` of shape [examples, outputs] and give one value an example."""

    name: str
    modality: Literal["text", "image"]

    has_labels: ClassVar[bool]
    default_metric: ClassVar[str]

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """What training minimises."""

    @abstractmethod
    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[Any]:
        """The answers that are scored. `labels` names the outputs."""

    @abstractmethod
    def log_likelihood(self, logits: Tensor, targets: Tensor) -> Tensor:
        """log p(target | input), up to a constant."""

    @abstractmethod
    def sample(self, logits: Tensor) -> Tensor:
        """Targets drawn from the model's own distribution."""

    @abstractmethod
    def fisher_terms(self, logits: Tensor) -> Tensor:
        """Terms, [examples, terms], whose squared gradients sum to an example's exact Fisher information."""

    @abstractmethod
    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        """KL(p_reference ‖ p_logits)."""
