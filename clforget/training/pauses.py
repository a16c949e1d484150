"""Checkpoints between a task's updates, from which it goes on exactly as it would have."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from clforget.training import remembered
from clforget.training.belongings import Belongings, Unsaveable
from clforget.training.loop import Loop

if TYPE_CHECKING:
    from clforget.training.learner import Learner

log = logging.getLogger(__name__)


class Keeper(Protocol):
    def due(self) -> bool: ...

    def keep(self, updates: int, weights: Mapping[str, Tensor], state: Any) -> None: ...

    def latest(self, device: torch.device) -> tuple[dict[str, Tensor], Any] | None: ...


class Pauses:
    def __init__(self, learner: Learner, loop: Loop, keeper: Keeper, started: float) -> None:
        self._learner, self._loop, self._keeper = learner, loop, keeper
        self._belongings = Belongings(learner.hooks.strategies, learner.run)
        self._possible = True
        #: When the task would have begun, had it had no pause.
        self.started = started

    def take_up(self) -> None:
        learner = self._learner
        if (found := self._keeper.latest(learner.run.device)) is None:
            return
        weights, state = found
        belongings = remembered.revived(state["belongings"], learner.network.pretrained, learner.task_called)
        if not self._belongings.fits(belongings):
            log.warning("a strategy lacks something that it had before, so the task starts again")
            return
        learner.restore_weights(weights)
        self._belongings.restore(belongings)
        self._loop.restore(state["loop"])
        self.started = time.perf_counter() - state["seconds"]

    def pause_if_due(self) -> None:
        learner, loop = self._learner, self._loop
        if not self._possible or loop.done == loop.planned or not self._keeper.due():
            return
        try:
            belongings = remembered.stored(self._belongings.saved(), learner.network.pretrained)
        except Unsaveable as obstacle:
            log.warning("%s, which cannot be saved, so there are checkpoints only between tasks", obstacle)
            self._possible = False
            return
        state = {"belongings": belongings, "loop": loop.saved(), "seconds": time.perf_counter() - self.started}
        self._keeper.keep(loop.done, learner.changed_weights(), state)
        self.started = time.perf_counter() - state["seconds"]
