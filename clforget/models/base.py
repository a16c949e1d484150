"""The base model. Each run trains a copy."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.chunked_logits import Logits
from clforget.models.head import Head
from clforget.tasks.task import EMBEDDING_HEAD, Example, Task

if TYPE_CHECKING:
    from clforget.kinds.base import TaskKind

ModelKind = Literal["text-encoder", "image", "causal", "encoder-decoder", "dual-encoder", "plain"]


class BackboneOutput(NamedTuple):
    #: What a head reads, [examples, representation_size].
    representation: Tensor
    #: The answers of the model's pre-trained head, by the names that the kinds give it.
    logits: Mapping[str, Logits] = MappingProxyType({})
    #: The last hidden state at each token that has a target.
    token_states: Tensor | None = None


class HeadMaker(Protocol):
    def new_head(self) -> Head: ...

    def new_outputs(self, labels: Sequence[str]) -> nn.Module: ...


class ModelInput(NamedTuple):
    """Where a batch enters the model."""

    #: The name of the input.
    name: str
    #: What embeds it, unless it is real numbers already.
    table: nn.Module | None = None
    #: Each position's example, counted from 1, and 0 for padding. None if each row is an example.
    owners: Tensor | None = None


class Pretrained(ABC):
    """How to feed one model, what its heads read, and how they are made."""

    name: str
    kind: ModelKind
    backbone: nn.Module
    representation_size: int
    #: A hash of its weights and configuration.
    fingerprint: str
    #: The trained head that it came with, from which a shared head starts.
    pretrained_head: Head | None = None
    #: A new output starts from the row that the model has for its class, unless another head has taken that.
    has_rows_for_classes = False
    tokenizer: Any = None
    #: The weights of its own head for tokens or prompts that its checkpoint lacked, as a classifier's does.
    missing: Sequence[str] = ()
    #: The parts of the backbone that follow its last hidden state, and its `towers`. No adapter goes there.
    head_paths: tuple[str, ...] = ()
    #: The parts of a multimodal backbone that text does not pass through.
    towers: tuple[str, ...] = ()
    #: Its forward pass is known to keep nothing in Python from one call to the next, and to copy nothing from there.
    replayable = True
    #: As `model.precision`, and what "auto" means on a GPU without bf16.
    precision, precision_without_bf16 = "auto", "fp16"
    #: As `model.quantize`.
    quantization: str | None = None
    #: It may recite rows that must stay in the results folder, so what it writes is cached in memory alone.
    is_confidential = False
    #: Where it is a fine-tune that is audited or repaired, its base model.
    tuned_from: "Pretrained | None" = None

    def trained_further(self, backbone: nn.Module, head: Head | None, fingerprint: str) -> "Pretrained":
        """The same model, as if it had come with other weights."""
        model = copy.copy(self)
        model.backbone, model.pretrained_head, model.fingerprint = backbone, head, fingerprint
        return model

    def encode(self, task: Task, inputs: Sequence[Any]) -> Sequence[Any]:
        """For a new head. Like the methods below, it does the work that is needed once, for all strategies."""
        return inputs

    def encode_for_language_modeling(self, task: Task, texts: Sequence[Any]) -> Sequence[Any]:
        raise UserError(f"{self.name} models no texts, and cannot run {task.kind.name}.")

    def encode_prompts(self, task: Task, prompts: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        raise UserError(f"{self.name} is an encoder, and cannot run {task.kind.name}. GPT-2, Llama and T5 can.")

    def encode_questions(self, task: Task, prompts: Sequence[Any]) -> Sequence[Any]:
        """Prompts that have no answers."""
        return self.encode_prompts(task, prompts, ())

    def encode_with_class_prompts(self, task: Task, images: Sequence[Any]) -> Sequence[Any]:
        raise UserError(f"{self.name} cannot run {task.kind.name}, which needs a model such as CLIP or SigLIP.")

    def with_token_targets(self, encoded: Any) -> Any:
        """An input that was encoded for a new head, as one for language modelling."""
        raise UserError(f"{self.name} models no texts.")

    def with_pixels(self, encoded: Any, change: Callable[[Tensor], Tensor]) -> Any:
        """An encoded image with its pixels changed."""
        return change(encoded)

    def sequences(self, encoded: Any) -> list[Any]:
        """An input as inputs of one sequence each."""
        return [encoded]

    def stored_input(self, encoded: Any) -> Any:
        """An encoded input as tensors, numbers and text, for a checkpoint."""
        return torch.as_tensor(encoded).clone()

    def restored_input(self, stored: Any) -> Any:
        return stored

    def model_input(self, backbone: Any, inputs: dict[str, Tensor]) -> ModelInput:
        return ModelInput("pixel_values")

    def shape(self, encoded: Any) -> tuple[int, ...]:
        """Equal for those of `sequences` that fill a batch without padding."""
        return ()

    def check_has_head(self, task: Task) -> None:
        """Refuse a task that needs a head of the model's own, if it came without."""
        if self.missing and task.uses_pretrained_head and task.head != EMBEDDING_HEAD:
            raise UserError(f"{self.name} came without {self.missing[0]}, so it cannot run {task.kind.name}.")

    def target_tokens(self, example: Example) -> int:
        return 0

    def was_truncated(self, example: Example) -> bool:
        """Whether its text lost tokens to the length limit."""
        return False

    def length(self, example: Example) -> int:
        """The size by which examples are sorted, when their order is free, so that batches need less padding."""
        return 0

    @abstractmethod
    def collate(self, inputs: Sequence[Any], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        """Encoded inputs as one batch, on the host."""

    @abstractmethod
    def run_backbone(self, backbone: nn.Module, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        """A batch through a copy of the backbone. `heads` are the names under which its own head is asked."""

    def heads_for(self, kind: "TaskKind") -> HeadMaker:
        return self

    @abstractmethod
    def new_head(self) -> Head:
        """A head with no outputs yet."""

    @abstractmethod
    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        """The block with which a head answers `labels`."""
