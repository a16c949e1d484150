"""A probe that lm-evaluation-harness scores. Its value for each example gives the paired intervals."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch

from clforget.data.harness import TASK, Harness, Score
from clforget.data.table import Row, Table
from clforget.errors import UserError, unknown
from clforget.kinds.language_modeling import LanguageModeling
from clforget.models.fast.cpu_matmul import fast_matmul
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.options import option
from clforget.tasks.metrics.scores import UNIT_SCALE, Metric
from clforget.tasks.task import Task

if TYPE_CHECKING:
    from clforget.evaluation.predictor import Predictor
    from clforget.models.base import Pretrained
    from clforget.scenario.task_schema import TaskConfig

PREFIX = "lm_eval."
FORM = "lm-eval"
#: About 2,000 tokens. lm-eval makes the logits of them all at once.
BYTES_IN_A_BATCH, MOST_IN_A_BATCH = 8192, 32
#: The metrics of which 1 is perfect. Others, such as f1, run to 1 in some tasks and to 100 in others.
SHARE = re.compile(r"(acc|acc_.*|.*_acc|exact_match|mcc)(\..*)?")


@dataclass(frozen=True, kw_only=True)
class LmEval(LanguageModeling):
    fewshot: int | None = option(None, "examples before each question; None is the task's own number", at_least=0)
    chat_template: bool = option(False, "put each question through the model's chat template")
    harness: Harness = field(init=False, repr=False, compare=False)

    default_metric = "accuracy"  # until the harness says which it has
    forms = (FORM,)
    has_targets = False

    @property
    def cache_key(self) -> Any:
        return self.name, self.harness.key

    def keys_not_inherited(self, defaults: Mapping[str, Any], entry: Mapping[str, Any]) -> set[str]:
        return defaults.keys() - {"limit", "max_drop", *self.keys}

    def check(self, config: TaskConfig) -> None:
        if not config.data.lm_eval:
            raise UserError("name lm-eval's task, as in data: {lm_eval: arc_easy}.")
        if not hasattr(config, "head"):
            raise UserError("one of lm-eval's tasks is only scored. List it under probes.")
        if given := config.model_fields_set & {"input", "target", "labels", "where", "cut"}:
            raise UserError(f"lm-eval reads its own examples, so {min(given)} does not apply. Remove it.")

    def metrics(self, wanted: Sequence[str]) -> tuple[Metric, ...]:
        """By default all that the task has, and its accuracy first."""
        scores = self.harness.scores
        names = [name.removeprefix(PREFIX) for name in wanted] or sorted(scores, key=lambda n: not SHARE.fullmatch(n))
        if not names:
            raise UserError("its tasks have no metric in common. List them as separate probes.")
        for name in names:
            if name not in scores:
                raise unknown("lm-eval metric", name, scores)
        return tuple(_metric(name, scores[name]) for name in dict.fromkeys(names))

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        return [Row(index, target) for index, target in enumerate(table.columns["label"])]

    def encode(self, model: Pretrained, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        """lm-eval has its own tokens. These only tell the examples apart."""
        model.encode_questions(task, [])  # which only a generative model can
        return [Encoded((TokenSequence(tokens(list(text.encode()))),)) for text in inputs]

    def predict_split(self, predictor: Predictor, form: str) -> list[Any]:
        task, places = predictor.task, [example.id.partition(":")[2] for example in predictor.examples]
        longest = max(len(e.input.sequences[0].ids) + len(e.target) for e in predictor.examples)
        with predictor.learner.scoring(task) as network, fast_matmul(network.device):
            tokenizer = network.pretrained.tokenizer
            if self.chat_template and not tokenizer.chat_template:
                raise UserError(
                    f"{network.pretrained.name} has no chat template. Remove chat_template from {task.name}."
                )
            return self.harness.evaluate(
                places,
                network.backbone,
                tokenizer,
                batch_size=max(1, min(MOST_IN_A_BATCH, BYTES_IN_A_BATCH // (longest * (1 + self.harness.fewshot)))),
                mixed_precision_dtype=network.dtype if network.mixed_precision else None,
                softmax_dtype=torch.float32,
            )


class Aggregate:
    """A score from each example's value, as lm-eval computes it."""

    def __init__(self, name: str, score: Score) -> None:
        self.name, self._score = name, score
        #: Checkpoints' keys go by this. The task's own settings are in its kind's key.
        self.cache_key = PREFIX + name

    def __call__(self, targets: Sequence[Any], examples: Sequence[Mapping[str, Any]]) -> float:
        by_task = defaultdict(list)
        for values in examples:
            if self.name in values:
                by_task[values[TASK]].append(values[self.name])
        weights = [len(own) if self._score.weight_by_size else 1 for own in by_task.values()]
        return fmean(map(self._score.aggregate, by_task.values()), weights)

    def quality(self, values: Mapping[str, Any]) -> float:
        """How well one example was answered. It is 0 where only a whole corpus has a score."""
        value = values.get(self.name)
        if isinstance(value, list):  # a perplexity has a log-likelihood and a length
            value = value[0]
        is_error = not self._score.higher_is_better and self._score.aggregate.__name__ == "mean"
        return float(value) * (-1 if is_error else 1) if isinstance(value, int | float) else 0.0


def _metric(name: str, score: Score) -> Metric:
    scale = UNIT_SCALE if SHARE.fullmatch(name) else PREFIX + name
    return Metric(
        PREFIX + name, Aggregate(name, score), form=FORM, lower_is_better=not score.higher_is_better, scale=scale
    )
