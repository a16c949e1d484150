"""Scores of one task's predictions."""

import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clforget.tasks import text_scores
from clforget.tasks.kind import Form

UNIT_SCALE = "1 is perfect"
#: exp of more than this is no float.
LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Metric:
    description: str
    #: From the targets, the predictions, and the task's labels in their order.
    compute: Callable[[Sequence[Any], Sequence[Any], Sequence[str]], float]
    #: The predictions that it reads.
    form: Form
    #: Makes higher better, for the retention metrics.
    oriented: Callable[[float], float] = operator.pos
    #: Once oriented, scores on one scale can be averaged as they are.
    scale: str = UNIT_SCALE

    @property
    def is_share(self) -> bool:
        """Whether it can be shown in per cent."""
        return self.scale == UNIT_SCALE and self.oriented is operator.pos


def _accuracy(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    return sum(target == prediction for target, prediction in zip(targets, predictions, strict=True)) / len(targets)


def _mean_f1(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    from sklearn.metrics import f1_score

    return float(f1_score(targets, predictions, labels=list(labels), average="macro", zero_division=0))


def _f1_macro(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    # Over the task's own labels: a shared head's answer from another task is a miss, not one more class.
    return _mean_f1(targets, predictions, sorted(set(targets) | (set(predictions) & set(labels))))


def _f1(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    return _mean_f1(targets, predictions, labels[1:]) if len(labels) == 2 else _f1_macro(targets, predictions, labels)


def _mcc(targets: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    from sklearn.metrics import matthews_corrcoef

    with warnings.catch_warnings(action="ignore"):  # it warns of a single label, for which 0 is right
        return float(matthews_corrcoef(targets, predictions))


def _pearson(targets: Sequence[float], predictions: Sequence[float], labels: Sequence[str]) -> float:
    if np.ptp(targets) == 0 or np.ptp(predictions) == 0:  # a collapsed model has learnt nothing
        return 0.0
    return float(np.corrcoef(targets, predictions)[0, 1])


def _spearman(targets: Sequence[float], predictions: Sequence[float], labels: Sequence[str]) -> float:
    from scipy.stats import rankdata

    return _pearson(rankdata(targets), rankdata(predictions), labels)


def _mse(targets: Sequence[float], predictions: Sequence[float], labels: Sequence[str]) -> float:
    return float(np.square(np.subtract(targets, predictions)).mean())


def _mae(targets: Sequence[float], predictions: Sequence[float], labels: Sequence[str]) -> float:
    return float(np.abs(np.subtract(targets, predictions)).mean())


def _perplexity(targets: Sequence[Any], texts: Sequence[Mapping[str, float]], labels: Sequence[str]) -> float:
    mean = math.fsum(text["nll"] for text in texts) / sum(text["tokens"] for text in texts)
    return math.exp(min(mean, LARGEST_EXPONENT))


def _of_text(description: str, score: Callable[..., float], *arguments: Any, scale: str = UNIT_SCALE) -> Metric:
    return Metric(description, lambda targets, outputs, _: score(targets, outputs, *arguments), "text", scale=scale)


METRICS = {
    "accuracy": Metric("share of examples answered rightly", _accuracy, "label"),
    "f1": Metric("F1 of the second label when there are two; otherwise f1_macro", _f1, "label"),
    "f1_macro": Metric("mean F1 over the task's labels", _f1_macro, "label"),
    "mcc": Metric("Matthews correlation; 0 for constant answers", _mcc, "label"),
    "pearson": Metric("linear correlation; 0 for constant answers", _pearson, "number"),
    "spearman": Metric("rank correlation; 0 for constant answers", _spearman, "number"),
    "mse": Metric("mean squared error", _mse, "number", operator.neg, "squared error"),
    "mae": Metric("mean absolute error", _mae, "number", operator.neg, "error"),
    "exact_match": _of_text("share of outputs that equal a reference", text_scores.exact_match),
    "bleu": _of_text("sacrebleu's corpus BLEU, from 0 to 1", text_scores.bleu),
    **{f"bleu_{n}": _of_text(f"BLEU over n-grams up to {n}", text_scores.bleu_n, n) for n in (1, 2, 3, 4)},
    "nist": _of_text("NIST-5, with no fixed maximum", text_scores.nist, scale="NIST"),
    "meteor": _of_text("METEOR, with exact and stem matches", text_scores.meteor),
    **{f"rouge_{v.lower()}": _of_text(f"ROUGE-{v} F-measure", text_scores.rouge, v) for v in ("1", "2", "L")},
    "cider": _of_text("CIDEr-D, from 0 to 10", text_scores.cider, scale="CIDEr"),
    # Its inverse is the geometric mean of the right tokens' probabilities, which is on accuracy's scale.
    "perplexity": Metric("over all target tokens; lower is better", _perplexity, "likelihood", lambda value: 1 / value),
}
