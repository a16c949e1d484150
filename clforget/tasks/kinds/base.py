"""The interface of a task kind: how a head's outputs become losses and predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

Form = Literal["label", "probabilities", "number", "text", "likelihood"]


@dataclass(frozen=True)
class TaskKind(ABC):
    """Methods take `logits` of shape [rows, outputs] and give one value a row: an example, or a target token."""

    name: str
    modality: Literal["text", "image"]

    #: All of a task's examples choose among one set of labels.
    has_labels: ClassVar[bool]
    default_metric: ClassVar[str]
    #: What its metrics can be computed from.
    forms: ClassVar[tuple[Form, ...]]
    #: A row of logits is a target token, and not an example.
    per_token: ClassVar[bool] = False
    #: Its inputs are `Prompt`s.
    prompted: ClassVar[bool] = False

    def own_head(self, task: str) -> str | None:
        """If the model's own head answers a task of this kind, the name under which it does."""
        return None

    def uniform_losses(self, logits: Tensor) -> Tensor:
        """The loss against all answers alike, which label smoothing mixes in."""
        return logits.new_zeros(len(logits))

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
