"""A probe's fresh head, on standardised features. scikit-learn is slow to import, and so is imported late."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: From the strongest down, so that a tie goes to the stronger.
PENALTIES = np.logspace(5, -1, 13)


def predict_numbers(features: np.ndarray, targets: Sequence[float], queries: np.ndarray) -> list[Any]:
    return _ridge().fit(features, targets).predict(queries).tolist()


def predict_labels(features: np.ndarray, targets: Sequence[str], queries: np.ndarray) -> list[Any]:
    """The penalty goes by accuracy. With many labels, squared error asks for far too strong a one, and a step
    from one of its choices to the next then passes for a change in what the model knows."""
    labels, numbers = np.unique(targets, return_inverse=True)
    if len(labels) == 1:
        return [targets[0]] * len(queries)
    return labels[_ridge(_accuracy).fit(features, np.eye(len(labels))[numbers]).predict(queries).argmax(1)].tolist()


def fitted_logits(
    losses: Callable[[Tensor, Tensor], Tensor], features: Tensor, targets: Tensor, queries: Tensor, outputs: int
) -> Tensor:
    """For any loss: the head that minimises Σ losses + ‖W‖² / 2, as scikit-learn's logistic regression does."""
    mean, spread = features.mean(0), features.std(0, correction=0)
    x, queries = ((rows - mean) / spread.where(spread > 0, 1) for rows in (features, queries))
    weight, bias = x.new_zeros(x.shape[1], outputs, requires_grad=True), x.new_zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=500, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = (losses(x @ weight + bias, targets).sum() + weight.square().sum() / 2) / len(x)
        loss.backward()
        return loss

    optimizer.step(objective)
    return (queries @ weight + bias).detach()


def _ridge(score: Callable[..., float] | None = None) -> Any:
    """Its penalty is chosen by leave-one-out on the training rows."""
    from sklearn.linear_model import RidgeCV
    from sklearn.metrics import make_scorer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), RidgeCV(PENALTIES, scoring=score and make_scorer(score)))


def _accuracy(one_hot: np.ndarray, scores: np.ndarray) -> float:
    return float(np.mean(one_hot.argmax(1) == scores.argmax(1)))
