"""A prompt and some answers to rank. A choice's logit is its log-likelihood after the prompt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clforget.data.chat_formats import PromptKeys
from clforget.data.choices import READINGS, as_asked, chooses_among_labels, read_choices, with_right_choices
from clforget.data.labels import check_labels, one_spelling
from clforget.data.prompts import check_answer_hidden, read_questions
from clforget.data.table import Row, Table, complete_rows
from clforget.errors import UserError, unknown
from clforget.kinds.language_modeling import as_language_modeling
from clforget.kinds.prompted import PromptedKind
from clforget.kinds.softmax import SoftmaxKind
from clforget.options import option
from clforget.tasks.labels import spelt_as_in
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import CHOICE_HEAD, Example, Task

if TYPE_CHECKING:
    from clforget.data.rows import Splits
    from clforget.evaluation.predictor import Predictor
    from clforget.models.base import Pretrained
    from clforget.scenario.task_schema import TaskConfig


@dataclass(frozen=True, kw_only=True)
class MultipleChoice(PromptedKind, SoftmaxKind):
    choices: list[str] | str | None = option(None, "a column that holds a list, or a column for each choice")  # noqa: RUF009
    letters: bool = option(False, "list the choices in the prompt, and rank their letters")
    answers: str | None = option(None, "how the right choice is written: text, letter, from-0 or from-1")

    default_metric = "accuracy"
    forms = ("label",)
    card = "choices"

    def target_columns(self, config: TaskConfig) -> list[str]:
        return [config.target, *self._choice_columns()]

    def check(self, config: TaskConfig) -> None:
        super().check(config)
        if self.choices is not None and not self.choices:
            raise UserError("choices names no column. Name some, or remove it.")
        if self.answers is not None and spelt_as_in(READINGS, self.answers) not in READINGS:
            raise unknown("form of answers", self.answers, READINGS)

    def prompt_keys(self, config: TaskConfig) -> PromptKeys:
        return super().prompt_keys(config)._replace(target_is_named=True)

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        keys = self.prompt_keys(config)
        # A column that is one of several choices does not say that it is the right one.
        check_answer_hidden(table, keys, harmless=self._choice_columns())
        prompts, answers = read_choices(table, read_questions(table, keys), config.target, self._choice_columns(table))
        return complete_rows(table, config.target, answers, [p is not None for p in prompts], warn, prompts)

    def after_reading(self, splits: Splits, config: TaskConfig) -> Splits:
        if chooses_among_labels(splits := super().after_reading(splits, config)):
            return one_spelling(splits)
        reading = self.answers and spelt_as_in(READINGS, self.answers)
        return with_right_choices(splits, self._choice_columns() or ["choices"], reading)

    def check_rows(self, splits: Splits) -> None:
        if chooses_among_labels(splits):
            check_labels(splits)

    def after_task_split(self, splits: Splits) -> Splits:
        return as_asked(splits, letters=self.letters)

    def identifying_parts(self, text: Prompt, table: Table) -> Sequence[str]:
        """Each choice is ranked alone, so their order is no part of the input. Nor are choices that all rows share."""
        return [str(text), *sorted(text.choices if self._choice_columns(table) else ())]

    def head_name(self, task: str, offered: str | None) -> str:
        return CHOICE_HEAD

    def for_pretrained_head(self, model: Pretrained, examples: Sequence[Example], like: Task) -> list[Example]:
        return as_language_modeling(model, examples, like)

    def encode_target(self, example: Example, labels: Sequence[str]) -> int:
        return example.input.original.choices.index(example.target)

    def predict_split(self, predictor: Predictor, form: str) -> list[Any]:
        pairs = zip(predictor.examples, predictor.logits().argmax(1).tolist(), strict=True)
        return [example.input.original.choices[best] for example, best in pairs]

    def _choice_columns(self, table: Table | None = None) -> list[str]:
        named = [self.choices] if isinstance(self.choices, str) else self.choices
        return named or (["choices"] if table and table.has("choices") else [])
