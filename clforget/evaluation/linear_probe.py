"""A probe's fresh head: ridge regression on standardised features, tuned by leave-one-out on its training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

#: From the strongest down, so that a tie goes to the stronger.
PENALTIES = np.logspace(5, -1, 13)


def predict_numbers(features: np.ndarray, targets: Sequence[float], queries: np.ndarray) -> list[Any]:
    return make_pipeline(StandardScaler(), RidgeCV(PENALTIES)).fit(features, targets).predict(queries).tolist()


def predict_labels(features: np.ndarray, targets: Sequence[str], queries: np.ndarray) -> list[Any]:
    """The penalty goes by accuracy. With many labels, squared error asks for far too strong a one, and a step
    from one of its choices to the next then passes for a change in what the model knows."""
    labels, numbers = np.unique(targets, return_inverse=True)
    if len(labels) == 1:
        return [targets[0]] * len(queries)
    ridge = make_pipeline(StandardScaler(), RidgeCV(PENALTIES, scoring=make_scorer(_accuracy)))
    return labels[ridge.fit(features, np.eye(len(labels))[numbers]).predict(queries).argmax(1)].tolist()


def _accuracy(one_hot: np.ndarray, scores: np.ndarray) -> float:
    return float(np.mean(one_hot.argmax(1) == scores.argmax(1)))
