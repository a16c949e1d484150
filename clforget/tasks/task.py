"""Tasks, examples and batches as the loop and the strategies see them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from clforget.tasks.config import Decoding, TrainSettings
from clforget.tasks.metrics.scores import Metric
from clforget.tasks.prompt import Prompt
from clforget.utils import distributed

if TYPE_CHECKING:
    from clforget.kinds.base import TaskKind

SHARED_HEAD = "shared"
#: The reference that a generative base model writes itself, and that no scenario needs to list.
SELF = "self"
#: The names under which a model's pre-trained head answers: with tokens, by ranking choices, and (before a task's
#: name) by comparing an image with prompts.
TOKEN_HEAD, CHOICE_HEAD, CLASS_PROMPTS_HEAD = "tokens", "choices", "prompts of "
#: The same for the model's sentence embeddings. An example has room for this many texts' side by side.
EMBEDDING_HEAD, EMBEDDED_TEXTS = "embeddings", 3
#: The name of the only output of a head for a task without labels.
VALUE = "value"
#: The input that holds the lengths of a batch's texts, if they are long. It stays on the CPU.
LENGTHS = "lengths"
#: The inputs that hold a `Teacher`'s arrays, if every example of the batch has one.
TEACHER_TOKENS, TEACHER_LOGITS = "teacher_tokens", "teacher_logits"
#: Where people cannot read a prediction, the form that reports show in its place.
SHOWN_FORMS = {"probabilities": "label", "divergence": "text"}
#: The logit of an answer that an example lacks.
ABSENT = torch.finfo(torch.float32).min


def is_pretrained_head(name: str | None) -> bool:
    fixed = (TOKEN_HEAD, CHOICE_HEAD, EMBEDDING_HEAD)
    return name in fixed or (name or "").startswith(CLASS_PROMPTS_HEAD)


@dataclass(eq=False)
class Task:
    """A task, a probe or a reference set, encoded for one model."""

    name: str
    kind: TaskKind
    #: The name of the head that answers it; None for a probe that fits its own.
    head: str | None
    #: The labels of its training examples, if its kind has any.
    labels: tuple[str, ...] = ()
    settings: TrainSettings = field(default_factory=TrainSettings)
    metrics: tuple[Metric, ...] = ()
    decoding: Decoding = field(default_factory=Decoding)
    #: In zero-shot classification, the text that stands for each label.
    class_prompts: tuple[str, ...] = ()
    #: Whether the model is told which task an example is from when it is scored.
    has_task_id: bool = True
    is_reference: bool = False
    #: Whether an example's input is the same each time that it is read, as it is without random augmentation.
    fixed_inputs: bool = False
    train: list[Example] = field(default_factory=list, repr=False)
    validation: list[Example] = field(default_factory=list, repr=False)
    test: list[Example] = field(default_factory=list, repr=False)
    #: Test rows whose input is also a training row's. They are answered, and count towards no score.
    leaked: list[Example] = field(default_factory=list, repr=False)
    #: Short hashes of the training rows' inputs, by which a later command knows them when the file is gone.
    training_inputs: Sequence[str] = field(default=(), repr=False)
    #: A hash of each test row's input before any transform, by the row's id. Empty in an Avalanche benchmark.
    test_inputs: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: A hash of each split's rows.
    fingerprints: dict[str, str] = field(default_factory=dict, repr=False)
    #: Over its training examples, in the kinds that predict tokens. It is filled in when first needed.
    mean_target_tokens: float | None = field(default=None, repr=False)
    #: In the kinds that have prompts, the prompt with its columns' names in braces.
    prompt: Prompt | None = field(default=None, repr=False)
    #: The inputs of `test` before they were encoded, to show to people.
    originals: Sequence[Any] = field(default=(), repr=False)
    #: What is done to its images before the model's processor reads them, as a scenario writes it.
    transform: str = ""
    #: The number that means white, in each mode of image that is wider than 8 bits.
    white_levels: dict[str, int] = field(default_factory=dict)
    #: The keys of its kind that the scenario gave, as JSON holds them.
    kind_keys: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: Where its rows are from, for people.
    source: str = ""

    @property
    def uses_pretrained_head(self) -> bool:
        return is_pretrained_head(self.head)

    @property
    def predicts_tokens(self) -> bool:
        return self.head == TOKEN_HEAD

    @property
    def output_labels(self) -> tuple[str, ...]:
        """The outputs that it needs of a new head."""
        return self.labels or (VALUE,)

    @property
    def classes(self) -> tuple[str, ...]:
        """Its labels, if each example has exactly one of them."""
        return self.labels if "label" in self.kind.forms else ()

    @property
    def forms(self) -> list[str]:
        """The predictions that its metrics read, and those that reports show beside them."""
        read = {metric.form for metric in self.metrics}
        shown = {shown for form, shown in SHOWN_FORMS.items() if form in read}
        return [form for form in self.kind.forms if form in read | shown]

    def examples(self, inputs: Sequence[Any], targets: Sequence[Any], ids: Sequence[str]) -> list[Example]:
        pairs = enumerate(zip(ids, targets, strict=True))
        return [Example(self, id_, target, inputs, index) for index, (id_, target) in pairs]


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    """A row of a task. It only points at its input, so a list of images costs no memory until it is read."""

    task: Task = field(repr=False)
    #: It is unique within the task's file or split.
    id: str
    #: As its kind read it: a label's name, a number, the right choice, or the texts that are right answers.
    target: Any
    _inputs: Sequence[Any] = field(repr=False)
    _index: int = field(repr=False)

    @property
    def input(self) -> Any:
        return self._inputs[self._index]


@dataclass(frozen=True)
class Batch:
    """Examples as tensors on the run's device. All but `inputs` have one entry an example, packed or not."""

    inputs: dict[str, Tensor]
    #: From the kinds' `encode_target`. Where heads differ in its shape, each row is flattened and filled up with 0.
    targets: Tensor
    #: Equal where two examples have the same label of the same head. Examples without labels all differ.
    classes: Tensor
    #: The heads that answer this batch, and each example's position among them.
    heads: tuple[tuple[str, TaskKind], ...]
    head_index: Tensor
    #: For each head, the shape of one example's target.
    target_shapes: tuple[tuple[int, ...], ...]
    #: What the batch counts for in an update. An example counts 1, or in generation its target's relative length.
    total_weight: float
    #: Each example's share of that, where they differ.
    example_weights: Tensor | None = None
    #: Each example's label smoothing, where there is any.
    smoothing: Tensor | None = None
    #: Where several processes train, `inputs` are those of the examples at these positions.
    shard_indices: Tensor | None = None
    #: A frozen backbone's representations, which were computed before.
    features: Tensor | None = None
    #: The further batches that strategies asked for with `run.bring`.
    brought: dict[str, Batch] = field(default_factory=dict)
    _examples: Sequence[Example] = field(default=(), repr=False)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def local_examples(self) -> int:
        return len(self if self.shard_indices is None else self.shard_indices)

    def targets_for(self, position: int) -> Tensor:
        """`targets` in the shape that one of `heads` takes, with 0 for the examples of the others."""
        shape = self.target_shapes[position]
        rows = self.targets.reshape(len(self), -1)[:, : math.prod(shape)]
        return (rows * (self.head_index == position)[:, None]).reshape(len(self), *shape)

    def positions_of(self, owners: Tensor) -> Tensor:
        """From examples as `inputs` count them, to their positions here. A row that does not count may be any's."""
        owners = owners.clamp_max(self.local_examples - 1)
        return owners if self.shard_indices is None else self.shard_indices[owners].clamp_max(len(self) - 1)

    def through_head(self, task: Task) -> Batch:
        """The same examples, all for the head of `task`."""
        assert task.head is not None
        heads, shapes = ((task.head, task.kind),), (tuple(self.targets.shape[1:]),)
        return replace(self, heads=heads, target_shapes=shapes, head_index=torch.zeros_like(self.head_index))

    def all_gather(self, rows: Tensor) -> Tensor:
        """A row for every example, from one for each that this process read."""
        return rows if self.shard_indices is None else distributed.gather_rows(rows, self.shard_indices, len(self))

    @property
    def tensors(self) -> list[Tensor]:
        own = [value for value in vars(self).values() if isinstance(value, Tensor)]
        return [*self.inputs.values(), *own, *(tensor for batch in self.brought.values() for tensor in batch.tensors)]

    @property
    def has_long_texts(self) -> bool:
        return LENGTHS in self.inputs or any(batch.has_long_texts for batch in self.brought.values())

    @property
    def shape(self) -> Hashable:
        """Equal for batches that take the same operations."""
        named = [*self.inputs.items(), *vars(self).items()]
        tensors = tuple((name, value.shape, value.dtype) for name, value in named if isinstance(value, Tensor))
        return tensors, repr(self.heads), tuple((name, batch.shape) for name, batch in self.brought.items())

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Batch:
        own: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        inputs = {name: tensor if name == LENGTHS else change(tensor) for name, tensor in self.inputs.items()}
        return replace(
            self, inputs=inputs, brought={n: batch.mapped(change) for n, batch in self.brought.items()}, **own
        )
