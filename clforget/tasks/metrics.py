"""Scores of one task's predictions."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Metric:
    description: str
    #: From the targets, the predictions, and the task's labels in their order.
    compute: Callable[[Sequence[Any], Sequence[Any], Sequence[str]], float]
    for_labels: bool
    higher_is_better: bool = True
    #: Scores on one scale can be averaged as they are.
    scale: str = "1 is perfect"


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


METRICS = {
    "accuracy": Metric("share of examples answered rightly", _accuracy, for_labels=True),
    "f1": Metric("F1 of the second label when there are two; otherwise f1_macro", _f1, for_labels=True),
    "f1_macro": Metric("mean F1 over the task's labels", _f1_macro, for_labels=True),
    "mcc": Metric("Matthews correlation; 0 for constant answers", _mcc, for_labels=True),
    "pearson": Metric("linear correlation; 0 for constant answers", _pearson, for_labels=False),
    "spearman": Metric("rank correlation; 0 for constant answers", _spearman, for_labels=False),
    "mse": Metric("mean squared error", _mse, for_labels=False, higher_is_better=False, scale="squared error"),
    "mae": Metric("mean absolute error", _mae, for_labels=False, higher_is_better=False, scale="error"),
}
