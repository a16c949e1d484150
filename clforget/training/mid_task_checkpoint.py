"""Checkpoints between a task's updates, from which it resumes exactly as it would have."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from clforget.training import stored_examples
from clforget.training.loop import Loop
from clforget.training.strategy_state import NotSerializable, StrategyAttributes

if TYPE_CHECKING:
    from clforget.training.learner import Learner

log = logging.getLogger(__name__)


class CheckpointStore(Protocol):
    def due(self) -> bool: ...

    def keep(self, updates: int, weights: Mapping[str, Tensor], state: Any) -> None: ...

    def latest(self, device: torch.device) -> tuple[dict[str, Tensor], Any] | None: ...


class MidTaskSaver:
    def __init__(self, learner: Learner, loop: Loop, checkpoint_store: CheckpointStore, started: float) -> None:
        self._learner, self._loop, self._checkpoint_store = learner, loop, checkpoint_store
        self._attributes = StrategyAttributes(learner.strategies, learner.run)
        self._possible = True
        #: When the task would have begun, had it had no pause.
        self.started = started

    def resume(self) -> None:
        learner = self._learner
        if (found := self._checkpoint_store.latest(learner.run.device)) is None:
            return
        weights, state = found
        attributes = stored_examples.restored(state["belongings"], learner.network.pretrained, learner.task_called)
        if not self._attributes.fits(attributes):
            log.warning("a strategy lacks something that it had before, so the task starts again")
            return
        learner.restore_weights(weights)
        self._attributes.restore(attributes)
        self._loop.load_state_dict(state["loop"])
        self.started = time.perf_counter() - state["seconds"]

    def save_if_due(self) -> None:
        learner, loop = self._learner, self._loop
        if not self._possible or loop.done == loop.planned or not self._checkpoint_store.due():
            return
        try:
            attributes = stored_examples.stored(self._attributes.saved(), learner.network.pretrained)
        except NotSerializable as obstacle:
            log.warning("%s, which cannot be saved, so there are checkpoints only between tasks", obstacle)
            self._possible = False
            return
        state = {"belongings": attributes, "loop": loop.state_dict(), "seconds": time.perf_counter() - self.started}
        self._checkpoint_store.keep(loop.done, learner.changed_weights(), state)
        self.started = time.perf_counter() - state["seconds"]
