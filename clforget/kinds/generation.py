"""A prompt and its answer. It is language modelling of the answer's tokens, and is scored by what the model writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from clforget.data.labels import check_not_withheld
from clforget.data.prompts import check_answer_hidden, read_answered
from clforget.data.table import Row, Table, complete_rows
from clforget.kinds.language_modeling import LanguageModeling
from clforget.kinds.prompted import PromptedKind
from clforget.options import option
from clforget.tasks.config import Decoding
from clforget.tasks.labels import label_key
from clforget.tasks.prompt import ASSISTANT, trimmed

if TYPE_CHECKING:
    from clforget.data.rows import Rows, Splits
    from clforget.evaluation.predictor import Predictor
    from clforget.scenario.task_schema import TaskConfig


@dataclass(frozen=True, kw_only=True)
class Generation(PromptedKind, LanguageModeling):
    generate: Decoding = option(Decoding(), "how outputs are decoded")  # noqa: RUF009
    merge_references: bool = option(False, "make one row, with several references, of those that share a prompt")

    default_metric = "rouge_l"
    forms = ("text", "likelihood")
    card = "prompts"

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        keys = self.prompt_keys(config)
        check_answer_hidden(table, keys, whole_examples=True)
        prompts, references = read_answered(table, keys)
        return complete_rows(table, config.target, references, [p is not None for p in prompts], warn, prompts)

    def after_reading(self, splits: Splits, config: TaskConfig) -> Splits:
        check_not_withheld(splits, free_text=True)
        if not self.merge_references:
            return splits
        return {split: _merged(rows, config.grouping_columns) for split, rows in splits.items()}

    def training_rows(self, rows: Rows) -> Rows:
        """A row for each distinct reference."""
        apart = [row._replace(target=(reference,)) for row in rows.rows for reference in dict.fromkeys(row.target)]
        return replace(rows, rows=apart)

    def inner_examples(self, row: Row) -> list[tuple[str, str]]:
        """A conversation's earlier replies, each after the turns before it."""
        assert row.prompt is not None
        turns = row.prompt.turns
        replies = [number for number, turn in enumerate(turns) if number and turn.role == ASSISTANT and turn.learnt]
        return [(str(replace(row.prompt, turns=turns[:number])), trimmed(turns[number].text)) for number in replies]

    @property
    def decoding(self) -> Decoding:
        return self.generate

    def scored_targets(self, encoded: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        """The references as this model would write them."""
        return [example.references for example in encoded]

    def predict_split(self, predictor: Predictor, form: str) -> list[Any]:
        return predictor.texts() if form == "text" else predictor.likelihoods()


def _merged(rows: Rows, columns: Sequence[str]) -> Rows:
    """One row for those that agree in their prompt and in `columns`, with the references of them all."""
    merged: dict[Any, Row] = {}
    for row, *cells in zip(rows.rows, *map(rows.names, columns), strict=True):
        key = (row.prompt, *(cell and label_key(cell) for cell in cells))
        merged[key] = merged[key]._replace(target=merged[key].target + row.target) if key in merged else row
    return replace(rows, rows=list(merged.values()))
