"""Early stopping, on validation rows alone."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from clforget.models.network import Network


class EarlyStopping:
    """`validate` scores the network as it is, with higher meaning better."""

    def __init__(self, network: Network, patience: int, validate: Callable[[], float]) -> None:
        self._network, self._patience, self._validate = network, patience, validate
        #: The validation score at the end of each epoch.
        self.scores: list[float] = []
        self._best: dict[str, Tensor] = {}

    def should_stop(self) -> bool:
        """At the end of an epoch."""
        with self._network.without_dropout():
            score = self._validate()
        if score > max(self.scores, default=-math.inf):
            frozen = {name for name, weight in self._network.named_parameters() if not weight.requires_grad}
            state = self._network.distinct_state()
            self._best = {name: state[name].detach().to("cpu", copy=True) for name in state.keys() - frozen}
        self.scores.append(score)
        return len(self.scores) - 1 - self.scores.index(max(self.scores)) >= self._patience

    def saved(self) -> dict[str, Any]:
        return {"scores": self.scores, "best": self._best}

    def restore(self, saved: dict[str, Any]) -> None:
        self.scores, self._best = saved["scores"], saved["best"]

    def return_to_best(self) -> None:
        self._network.load_distinct_state({**self._network.distinct_state(), **self._best})
