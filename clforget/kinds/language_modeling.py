"""Running text, whose tokens the model's pre-trained head predicts. The logits have a row for each target token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from clforget.data.cells import filled_inputs
from clforget.data.table import Row, Table
from clforget.kinds.softmax import SoftmaxKind
from clforget.tasks.task import TOKEN_HEAD, Batch, Example, Task

if TYPE_CHECKING:
    from clforget.evaluation.predictor import Predictor
    from clforget.models.base import Pretrained
    from clforget.scenario.task_schema import TaskConfig


class LanguageModeling(SoftmaxKind):
    default_metric = "perplexity"
    forms: ClassVar[tuple[str, ...]] = ("likelihood",)
    eval_batch_factor = 1  # logits over a vocabulary take as much memory as training does
    card = "language"

    def target_columns(self, config: TaskConfig) -> list[str]:
        return []

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        """Running text has empty lines, so those get no warning."""
        return [Row(index, "") for index, filled in enumerate(filled_inputs(table, config.input_columns)) if filled]

    def head_name(self, task: str, offered: str | None) -> str:
        return TOKEN_HEAD

    def encode(self, model: Pretrained, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        return model.encode_for_language_modeling(task, inputs)

    def for_pretrained_head(self, model: Pretrained, examples: Sequence[Example], like: Task) -> list[Example]:
        return as_language_modeling(model, examples, like)

    def encode_target(self, example: Example, labels: Sequence[str]) -> int:
        return 0  # its target tokens are among the batch's inputs

    def example_weight(self, model: Pretrained, example: Example) -> float:
        return relative_length(model, example)

    def logit_examples(self, batch: Batch) -> Tensor:
        return batch.inputs["owners"]

    def logit_targets(self, batch: Batch, targets: Tensor) -> Tensor:
        return batch.inputs["target_ids"]

    def predict_split(self, predictor: Predictor, form: str) -> list[Any]:
        return predictor.likelihoods()


def relative_length(model: Pretrained, example: Example) -> float:
    """As its weight: within a task every target token counts the same, and between tasks every example on average."""
    task = example.task
    if task.mean_target_tokens is None:
        task.mean_target_tokens = fmean(map(model.target_tokens, task.train or task.test))
    return model.target_tokens(example) / task.mean_target_tokens


def as_language_modeling(model: Pretrained, examples: Sequence[Example], like: Task) -> list[Example]:
    """A classifier's texts, with some of their own tokens as the targets."""
    kind = LanguageModeling("language-modeling", "text")
    task = Task(like.name, kind, TOKEN_HEAD, settings=like.settings, mean_target_tokens=1.0)
    inputs = [model.with_token_targets(example.input) for example in examples]
    return task.examples(inputs, [None] * len(examples), [example.id for example in examples])
