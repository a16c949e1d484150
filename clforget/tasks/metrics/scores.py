"""Scores of one task's predictions."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from clforget.errors import UserError
from clforget.tasks.metrics import ranking, several_labels, text_scores

UNIT_SCALE = "1 is perfect"
INVERSE_SCALE = "its inverse is at most 1"
#: The base model's is 0, so a change in it is told in nats, and never as a share.
KL = "kl"
#: A model that has drifted by more nats a token than this answers noticeably otherwise.
NOTABLE_DRIFT = 0.1
TORCHMETRICS_PREFIX = "torchmetrics."
#: exp of more than this is no float.
LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Metric:
    """A score of one task's predictions."""

    name: str
    #: From the targets and the predictions and, with `needs_labels`, the task's labels in their order.
    compute: Callable[..., float]
    description: str = ""
    _: KW_ONLY
    #: The predictions that it reads: one of its kind's `forms`.
    form: str = "label"
    lower_is_better: bool = False
    #: Scores that name the same scale can be averaged. An error has one of its own, unless it names another.
    scale: str = UNIT_SCALE
    needs_labels: bool = False

    def __post_init__(self) -> None:
        if self.lower_is_better and self.scale == UNIT_SCALE:
            object.__setattr__(self, "scale", self.name)

    def __call__(self, targets: Sequence[Any], predictions: Sequence[Any], labels: Sequence[str]) -> float:
        value = float(self.compute(targets, predictions, *[labels] * self.needs_labels))
        if not math.isfinite(value):
            raise UserError(f"the metric {self.name} gave {value}, and a score must be a finite number.")
        return value

    def oriented(self, value: float) -> float:
        """Turned round if lower is better, for the retention metrics."""
        if self.scale == INVERSE_SCALE:
            return 1 / value
        return -value if self.lower_is_better else value


def _accuracy(targets: Sequence[str], predictions: Sequence[str]) -> float:
    return sum(target == prediction for target, prediction in zip(targets, predictions, strict=True)) / len(targets)


def _mean_f1(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    from sklearn.metrics import f1_score

    return float(f1_score(targets, predictions, labels=list(labels), average="macro", zero_division=0))


def _f1_macro(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    # Over the task's own labels: a shared head's answer from another task is a miss, not one more class.
    return _mean_f1(targets, predictions, sorted(set(targets) | (set(predictions) & set(labels))))


def _f1(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    return _mean_f1(targets, predictions, labels[1:]) if len(labels) == 2 else _f1_macro(targets, predictions, labels)


def _mcc(targets: Sequence[str], predictions: Sequence[str]) -> float:
    from sklearn.metrics import matthews_corrcoef

    with warnings.catch_warnings(action="ignore"):  # it warns of a single label, for which 0 is right
        return float(matthews_corrcoef(targets, predictions))


def _pearson(targets: Sequence[float], predictions: Sequence[float]) -> float:
    if np.ptp(targets) == 0 or np.ptp(predictions) == 0:  # a collapsed model has learnt nothing
        return 0.0
    return float(np.corrcoef(targets, predictions)[0, 1])


def _spearman(targets: Sequence[float], predictions: Sequence[float]) -> float:
    from scipy.stats import rankdata

    return _pearson(rankdata(targets), rankdata(predictions))


def _mse(targets: Sequence[float], predictions: Sequence[float]) -> float:
    return float(np.square(np.subtract(targets, predictions)).mean())


def _mae(targets: Sequence[float], predictions: Sequence[float]) -> float:
    return float(np.abs(np.subtract(targets, predictions)).mean())


def _perplexity(targets: Sequence[Any], texts: Sequence[Mapping[str, float]]) -> float:
    mean = math.fsum(text["nll"] for text in texts) / sum(text["tokens"] for text in texts)
    return math.exp(min(mean, LARGEST_EXPONENT))


def _kl(targets: Sequence[Any], answers: Sequence[Mapping[str, float]]) -> float:
    return math.fsum(answer["kl"] for answer in answers) / sum(answer["tokens"] for answer in answers)


def _of_text(name: str, description: str, score: Callable[..., float], *more: Any, scale: str = UNIT_SCALE) -> Metric:
    return Metric(name, lambda targets, outputs: score(targets, outputs, *more), description, form="text", scale=scale)


def _multi_label_f1(average: str, description: str) -> Metric:
    return Metric(f"f1_{average}", partial(several_labels.multi_label_f1, average), description, form="labels")


def _of_entities(name: str, description: str, function: str, average: str = "micro") -> Metric:
    return Metric(name, partial(several_labels.entity_score, function, average), description, form="entities")


def _of_ranks(name: str, depth: int, description: str, function: str) -> Metric:
    score = partial(ranking.mean_score, function, depth)
    return Metric(f"{name}_{depth}", score, f"{description}, in the first {depth}", form="ranks")


#: What `f1_macro` means where a text has several labels.
MULTI_LABEL_F1_MACRO = _multi_label_f1("macro", "mean F1 over the task's labels")
_BUILT_IN = [
    Metric("accuracy", _accuracy, "share of examples answered rightly"),
    Metric("f1", _f1, "F1 of the second label when there are two; otherwise f1_macro", needs_labels=True),
    Metric("f1_macro", _f1_macro, "mean F1 over the task's labels", needs_labels=True),
    Metric("mcc", _mcc, "Matthews correlation; 0 for constant answers"),
    _multi_label_f1("micro", "F1 over all of the labels of all texts"),
    _of_entities("entity_f1", "F1 over all entities", "f1_score"),
    _of_entities("entity_f1_macro", "mean F1 over the types of entity", "f1_score", "macro"),
    _of_entities("entity_precision", "share of the entities found that are right", "precision_score"),
    _of_entities("entity_recall", "share of the entities that are found", "recall_score"),
    _of_ranks("ndcg", 10, "normalised discounted cumulative gain", "retrieval_normalized_dcg"),
    _of_ranks("mrr", 10, "mean reciprocal rank of the first relevant document", "retrieval_reciprocal_rank"),
    *(_of_ranks("recall", depth, "share of the relevant documents", "retrieval_recall") for depth in (1, 10, 100)),
    Metric("pearson", _pearson, "linear correlation; 0 for constant answers", form="number"),
    Metric("spearman", _spearman, "rank correlation; 0 for constant answers", form="number"),
    Metric("mse", _mse, "mean squared error", form="number", lower_is_better=True),
    Metric("mae", _mae, "mean absolute error", form="number", lower_is_better=True),
    _of_text("exact_match", "share of outputs that equal a reference", text_scores.exact_match),
    _of_text("bleu", "sacrebleu's corpus BLEU, from 0 to 1", text_scores.bleu),
    *(_of_text(f"bleu_{n}", f"BLEU over n-grams up to {n}", text_scores.bleu_n, n) for n in (1, 2, 3, 4)),
    _of_text("nist", "NIST-5, with no fixed maximum", text_scores.nist, scale="NIST"),
    _of_text("meteor", "METEOR, with exact and stem matches", text_scores.meteor),
    *(_of_text(f"rouge_{v.lower()}", f"ROUGE-{v} F-measure", text_scores.rouge, v) for v in ("1", "2", "L")),
    _of_text("cider", "CIDEr-D, from 0 to 10", text_scores.cider, scale="CIDEr"),
    # Its inverse runs from 0 to 1, and yet is not on accuracy's scale: from 30 to 300, it falls by three points.
    Metric("perplexity", _perplexity, "over target tokens; lower is better", form="likelihood", scale=INVERSE_SCALE),
    Metric(KL, _kl, "drift from the base model, in nats a token", form="divergence", lower_is_better=True),
]
METRICS = {metric.name: metric for metric in _BUILT_IN}
#: Those that run from 0 to 1. Others on their scale, a plugin's among them, may be negative.
SHARES = {metric.name for metric in _BUILT_IN if metric.scale == UNIT_SCALE} - {"mcc", "pearson", "spearman"}
