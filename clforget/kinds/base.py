"""All that a kind of task decides, in the order in which a run needs it.

The defaults suit a kind that puts a new head on a text or an image. Such a kind sets `default_metric` and `forms`, and
writes `encode_target`, `losses` and `predict`. It needs `labels_in` for a head of several outputs, and `parse_target`
unless its target is plain text.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from clforget.data.cells import as_text, filled_inputs
from clforget.data.labels import check_not_withheld
from clforget.data.table import Row, Table, complete_rows
from clforget.data.target_leaks import check_target_hidden
from clforget.errors import UserError, within
from clforget.tasks import linear_probe
from clforget.tasks.config import Decoding

if TYPE_CHECKING:
    from clforget.data.rows import Rows, Splits
    from clforget.evaluation.predictor import Predictor
    from clforget.models.base import Pretrained
    from clforget.scenario.task_schema import TaskConfig
    from clforget.tasks.metrics.scores import Metric
    from clforget.tasks.prompt import Prompt
    from clforget.tasks.task import Batch, Example, Task


@dataclass(frozen=True)
class TaskKind(ABC):
    """In a subclass that is a frozen dataclass too, the further fields are its tasks' keys in a scenario."""

    name: str
    modality: Literal["text", "image"]

    default_metric: ClassVar[str]
    #: The forms of its predictions. A metric names the one that it reads.
    forms: ClassVar[tuple[str, ...]]
    #: Evaluation keeps no activations, so its batches are this many times as large as training's.
    eval_batch_factor: ClassVar[int] = 4
    #: Which code an export's card has: for plain "inputs", "prompts", "choices" or "language".
    card: ClassVar[str] = "inputs"
    #: Without, its rows are only put to the model: they are no task, and no input to the diagnostics.
    has_targets: ClassVar[bool] = True
    #: Its new head answers each token of a text, so its logits have a row for each.
    labels_tokens: ClassVar[bool] = False
    #: An example's loss depends on the others in its batch.
    compares_examples: ClassVar[bool] = False

    # The scenario

    @property
    def keys(self) -> list[str]:
        return [field.name for field in fields(self) if field.init and field.name not in ("name", "modality")]

    def with_keys(self, keys: Mapping[str, Any]) -> Self:
        return replace(self, **keys) if keys else self

    @property
    def cache_key(self) -> Any:
        """A built-in kind's part in checkpoints' keys. It has whatever changes results and is in no row."""
        return self.name

    def keys_not_inherited(self, defaults: Mapping[str, Any], entry: Mapping[str, Any]) -> set[str]:
        """The common keys that `entry` does not take from the scenario's `defaults`."""
        return {"labels"} if "kind" in entry and defaults.get("kind") != self.name else set()

    def input_columns(self, config: TaskConfig) -> list[str]:
        return config.input or [self.modality]

    def target_columns(self, config: TaskConfig) -> list[str]:
        return [config.target]

    def metrics_for(self, config: TaskConfig, known: Mapping[str, Metric]) -> tuple[Metric, ...]:
        return tuple(known[name] for name in dict.fromkeys(config.metrics or [self.default_metric]))

    def check(self, config: TaskConfig) -> None:
        """Refuse the common keys that do not apply."""
        self._check_inputs(config)
        if config.labels:
            raise UserError(f"{self.name} takes no key labels, which renames classes. Remove it.")
        self._check_needs_no_classes(config)

    # Rows

    def parse_target(self, cell: Any) -> Any:
        """A cell of the target column as a text, a number or a tuple of those. None leaves its row out."""
        return as_text(cell) or None

    def read_targets(self, table: Table, column: str) -> Sequence[Any]:
        targets = []
        for place, cell in zip(table.places, table.columns[table.find(column)], strict=True):
            with within(f"row {place}"):
                target = self.parse_target(None if isinstance(cell, float) and math.isnan(cell) else cell)
            targets.append(tuple(target) if isinstance(target, list) else target)
        return targets

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        inputs = self.input_columns(config)
        check_target_hidden(table, inputs, config.target)
        filled = filled_inputs(table, inputs, [config.target]) if self.modality == "text" else None
        return complete_rows(table, config.target, self.read_targets(table, config.target), filled, warn)

    def labels_in(self, target: Any) -> Sequence[str]:
        """The labels that a target names. A head has an output for each label of its tasks, or else one."""
        return ()

    def class_of(self, target: Any) -> str | None:
        """A row's one class, if it has one. Samples are stratified, and data sets are cut, by it."""
        return next(iter(self.labels_in(target)), None) if "label" in self.forms else None

    def after_reading(self, splits: Splits, config: TaskConfig) -> Splits:
        """Settle what depends on all of the splits, such as how a label is spelt."""
        check_not_withheld(splits)
        return splits

    def check_rows(self, splits: Splits) -> None:  # noqa: B027
        """Refuse the rows that `where` has kept, if no score on them would be right."""

    def after_task_split(self, splits: Splits) -> Splits:
        """Settle what depends on one task's rows, before they are sampled."""
        return splits

    def training_rows(self, rows: Rows) -> Rows:
        return rows

    def scored_rows(self, rows: Rows) -> Rows:
        """A task's test or validation rows, before they are sampled."""
        return rows

    def identifying_parts(self, text: Any, table: Table) -> Sequence[str]:
        """What makes two text inputs the same one, which must not be both trained on and scored."""
        return [text] if isinstance(text, str) else text

    def inner_examples(self, row: Row) -> list[tuple[str, str]]:
        """Further inputs and targets that training on `row` also learns."""
        return []

    # The model's inputs and head

    def head_name(self, task: str, offered: str | None) -> str | None:
        """The head that answers the task: the new one that is `offered`, or one of the model's pre-trained heads."""
        return offered

    def class_prompts(self, splits: Splits, config: TaskConfig) -> dict[str, str]:
        return {}

    def prompt_template(self, config: TaskConfig, table: Table) -> Prompt | None:
        return None

    @property
    def decoding(self) -> Decoding:
        return Decoding()

    def encode(self, model: Pretrained, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        """The work on a split's inputs that is done once, such as tokenising."""
        return model.encode(task, inputs)

    def scored_targets(self, encoded: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        return targets

    def for_pretrained_head(self, model: Pretrained, examples: Sequence[Example], like: Task) -> list[Example]:
        """See `Run.for_own_head`."""
        raise UserError(f"the model's pre-trained head does not answer {self.name}.")

    # Batches

    @abstractmethod
    def encode_target(self, example: Example, labels: Sequence[str]) -> Any:
        """A number or a list of numbers, for its row of the float32 `targets`. `labels` names the head's outputs."""

    def example_weight(self, model: Pretrained, example: Example) -> float | None:
        """What the example counts for in an update. None where all count alike."""
        return None

    def logit_examples(self, batch: Batch) -> Tensor | None:
        """For each row of the logits, the position of its example. None where a row is an example."""
        return None

    def logit_targets(self, batch: Batch, targets: Tensor) -> Tensor:
        return targets

    # The loss. These take `logits` of the shape [rows, outputs], and reduce nothing over the rows.

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """What training minimises."""

    def uniform_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """What label smoothing mixes in. By default it changes nothing."""
        return self.losses(logits, targets)

    def log_likelihood(self, logits: Tensor, targets: Tensor) -> Tensor:
        """log p(target | input), up to a constant."""
        return -self.losses(logits, targets)

    def sample(self, logits: Tensor) -> Tensor:
        """Targets drawn from the model's own distribution."""
        raise self._lacks("sample")

    def fisher_terms(self, logits: Tensor) -> Tensor:
        """Terms, [examples, terms], whose squared gradients sum to an example's exact Fisher information."""
        raise self._lacks("fisher_terms")

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        """KL(p_reference ‖ p_logits)."""
        raise self._lacks("divergence")

    # Predictions

    @abstractmethod
    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[Any]:
        """A prediction for each row, as a value that JSON can hold. `labels` names the outputs."""

    def predict_split(self, predictor: Predictor, form: str) -> list[Any] | None:
        """A split's predictions in one of `forms`. None if the head lacks the task's labels as yet."""
        labels = predictor.labels()
        return None if labels is None else self.predict(predictor.logits(), labels)

    def predict_with_fresh_head(self, predictor: Predictor) -> list[Any]:
        probe = predictor.task
        features = predictor.on([*probe.train, *predictor.examples]).representations().double()
        return self.linear_probe(probe, features[: len(probe.train)], features[len(probe.train) :])

    def linear_probe(self, probe: Task, features: Tensor, queries: Tensor) -> list[Any]:
        """The predictions for `queries` of a linear head that is fitted to the `features` of `probe.train`."""
        labels = probe.output_labels
        targets = torch.tensor([self.encode_target(example, labels) for example in probe.train], dtype=features.dtype)
        return self.predict(linear_probe.fitted_logits(self.losses, features, targets, queries, len(labels)), labels)

    # Export

    def configure_export(self, config: Any) -> None:  # noqa: B027
        """Set what transformers must know of the head, such as `config.problem_type`."""

    def answer_code(self) -> str | None:
        """`predict` as a Python expression, of one example's `scores` and the head's `labels`, for the model card."""
        return None

    def served_code(self) -> str | None:
        """An expression like `answer_code`'s, for the dict that a registered model returns for an example."""
        return None

    def _overrides(self, method: str, base: type[TaskKind]) -> bool:
        return getattr(type(self), method) is not getattr(base, method)

    def _check_inputs(self, config: TaskConfig) -> None:
        if len(self.input_columns(config)) > (2 if self.modality == "text" and self.target_columns(config) else 1):
            raise UserError("input takes one column, or two for a pair of texts to classify.")

    def _check_needs_no_classes(self, config: TaskConfig) -> None:
        if config.cut and config.cut.classes:
            raise UserError(f"{self.name} has no classes. Cut it by a column.")
        if config.limit.shots:
            raise UserError(f"{self.name} has no classes to take shots of. Use limit.train.")

    def _lacks(self, method: str) -> UserError:
        return UserError(f"it needs a method {method}, which the kind {self.name} does not have.")
