"""Prompts without answers. The base model answers them, and a model is judged by how far it has drifted from that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clforget.data.chat_formats import ANSWERS, PromptKeys
from clforget.data.prompts import read_questions
from clforget.data.table import Row, Table
from clforget.errors import UserError
from clforget.kinds.language_modeling import LanguageModeling
from clforget.kinds.prompted import PromptedKind
from clforget.options import option
from clforget.tasks.config import Decoding
from clforget.tasks.task import Task

if TYPE_CHECKING:
    from clforget.evaluation.predictor import Predictor
    from clforget.models.base import Pretrained
    from clforget.scenario.task_schema import TaskConfig


@dataclass(frozen=True, kw_only=True)
class Prompts(PromptedKind, LanguageModeling):
    answer_tokens: int = option(32, "the base model's answers are cut at this length", at_least=1)

    default_metric = "kl"
    forms = ("divergence", "text")
    has_targets = False

    @property
    def cache_key(self) -> Any:
        return self.name, self.answer_tokens

    def target_columns(self, config: TaskConfig) -> list[str]:
        return []

    def check(self, config: TaskConfig) -> None:
        super().check(config)
        if config.needs_training_rows and config.needs_test_rows:
            raise UserError("prompts have no answers to learn. List them under probes or references.")
        if any(metric.form != "divergence" for metric in config.task_metrics):
            raise UserError("prompts have no answers to score against. Their metric is kl.")

    def prompt_keys(self, config: TaskConfig) -> PromptKeys:
        return super().prompt_keys(config)._replace(target=ANSWERS[0], target_is_named=False)

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        prompts = read_questions(table, self.prompt_keys(config))
        return [Row(index, ("",), prompt) for index, prompt in enumerate(prompts) if prompt]

    @property
    def decoding(self) -> Decoding:
        return Decoding(max_new_tokens=self.answer_tokens)

    def encode(self, model: Pretrained, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        return model.encode_questions(task, inputs)

    def predict_split(self, predictor: Predictor, form: str) -> list[Any]:
        answered = predictor.answered_by_base_model()
        return answered.texts() if form == "text" else answered.divergences()
