"""A model and its strategies in clforget's own loop, taken from task to task."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.models.base import Pretrained
from clforget.models.live.base import LiveModel
from clforget.models.live.network import LiveNetwork
from clforget.models.network import Network
from clforget.models.shared_weights import bytes_of, is_shared
from clforget.strategy import Strategy
from clforget.tasks.metrics.scales import Scale, one_scale, scale_free
from clforget.tasks.task import Example, Task
from clforget.training import stored_examples
from clforget.training.early_stopping import EarlyStopping
from clforget.training.loop import Loop, Progress
from clforget.training.loop_backend import LoopBackend
from clforget.training.mid_task_checkpoint import CheckpointStore, MidTaskSaver
from clforget.training.session import Session
from clforget.utils.rng import RngStream

#: Enough to tell the size of a task's rows, without decoding every image.
ROWS_MEASURED = 200


@dataclass
class TaskRecord:
    """What training one task took."""

    losses: list[dict[str, float]]
    examples_seen: int
    seconds: float
    trainable_parameters: int
    state_bytes: int
    #: Whether `before_task` added or removed weights, and so must be called again on resuming.
    reshaped: bool = False
    #: With early stopping, the validation score after each epoch.
    validation: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    learning_rates: dict[str, list[float]] = field(default_factory=dict)


class Learner(Session):
    """A `Session` that trains a copy of the base model in clforget's own loop."""

    def __init__(
        self,
        pretrained: Pretrained,
        strategies: Sequence[Strategy],
        seed: int,
        device: torch.device,
        references: Sequence[Task] = (),
    ) -> None:
        network = LiveNetwork(pretrained, device) if isinstance(pretrained, LiveModel) else Network(pretrained, device)
        super().__init__(network, strategies, LoopBackend(), seed, references)
        self._mid_task = False

    def learn(
        self,
        task: Task,
        progress: Progress = lambda *_: None,
        validate: Callable[[Task], float] | None = None,
        checkpoint_store: CheckpointStore | None = None,
    ) -> TaskRecord:
        """`validate` scores validation rows, for early stopping. `checkpoint_store` takes checkpoints mid-task."""
        run, started = self.run, time.perf_counter()
        examples = self.begin_task(task)
        pretrained_head = tuple(f"backbone.{path}." for path in self.network.pretrained.head_paths)
        trainable = [
            weight for name, weight in run.trainable(head=False).items() if not name.startswith(pretrained_head)
        ]
        trainable += self.network.auxiliary.parameters()
        stopping = self._early_stopping(task, examples, validate) if validate else None
        losses, examples_seen, started = self._train(examples, progress, stopping, checkpoint_store, started)
        self.end_task()
        if run.device.type == "cuda":
            torch.cuda.synchronize(run.device)
        return TaskRecord(
            losses=losses,
            examples_seen=examples_seen,
            seconds=time.perf_counter() - started,
            trainable_parameters=sum(weight.numel() for weight in trainable),
            state_bytes=_bytes(self.state_dict()) + self._reread_bytes(),
            reshaped=self.reshaped,
            learning_rates=self.learning_rates(task) if losses else {},
            validation=stopping.scores if stopping else [],
        )

    @contextmanager
    def scoring(self, task: Task) -> Iterator[Network]:
        """The network as it answers `task`: with the strategies' `eval_weights`, and off the training streams."""
        with torch.no_grad(), RngStream("scoring", device=self.run.device).active():
            weights = {} if self._mid_task else self.eval_weights(task)  # strategies are asked only between tasks
            with self.network.substituted(weights):
                yield self.network

    def learning_rates(self, task: Task) -> dict[str, list[float]]:
        """Of what trains now: the "backbone" at `train.lr`, an "adapter" at its own, and the "head"."""
        overrides = self.run._rates
        trained = [weight for weight in self.network.backbone.parameters() if weight.requires_grad]
        head = self.network.head(task.head)
        rates = {
            "backbone": {task.settings.lr for weight in trained if weight not in overrides},
            "adapter": {overrides[weight].lr for weight in trained if weight in overrides},
            "head": {task.settings.head_lr for weight in (head.parameters() if head else ()) if weight.requires_grad},
        }
        return {part: sorted(found) for part, found in rates.items() if found}

    def keeps_examples(self) -> bool:
        return any(part.rereads_tasks or stored_examples.has_examples(part.state) for part in self.strategies)

    def held_bytes(self) -> int:
        """On the device: the base model, the weights that are this run's own, and the strategies' state."""
        if self.run.device.type == "cuda":
            return torch.cuda.memory_allocated(self.run.device)
        own = [weight for weight in self.network.distinct_state().values() if not is_shared(weight)]
        weights = bytes_of([*self.network.pretrained.backbone.parameters(), *own]) + self.run._initial.copied_bytes
        return weights + _bytes([strategy.state for strategy in self.strategies])

    def changed_weights(self) -> dict[str, Tensor]:
        """The heads, and whatever else differs from its initial value."""
        self.run._initial.add_new()
        return {
            name: weight.detach().cpu()
            for name, weight in self.network.distinct_state().items()
            if name.startswith("heads.") or self.run._initial.differs(name, weight)
        }

    def restore(self, changed_weights: Mapping[str, Tensor], states: Mapping[str, Any]) -> None:
        self.restore_weights(changed_weights)
        self.load_state_dict(states)

    def restore_weights(self, changed_weights: Mapping[str, Tensor]) -> None:
        if strange := changed_weights.keys() - self.network.state_dict().keys():
            raise UserError(
                f"the checkpoint has a weight {min(strange)}, and the model has none. "
                "A strategy that is to resume adds its weights in adapt_model or before_task."
            )
        self.network.load_distinct_state(ChainMap(dict(changed_weights), cast(Any, self.run.initial_weights())))

    def _train(
        self,
        examples: Sequence[Example],
        progress: Progress,
        stopping: EarlyStopping | None,
        checkpoint_store: CheckpointStore | None,
        started: float,
    ) -> tuple[list[dict[str, float]], int, float]:
        """The optimiser's state goes when this returns, which leaves its memory to the strategies' `after_task`."""
        loop = Loop(self, examples, stopping)
        saver = MidTaskSaver(self, loop, checkpoint_store, started) if checkpoint_store and loop.planned else None
        if saver:
            saver.resume()
        self._mid_task = True
        for _ in loop:
            progress(loop.done, loop.planned, loop.losses[-1].get("task") if loop.losses else None)
            if saver:
                saver.save_if_due()
        self._mid_task = False
        return loop.losses, loop.examples_seen, saver.started if saver else started

    def _reread_bytes(self) -> int:
        """The training rows that must be kept for a strategy that goes back to them, as a buffer would hold them."""
        if not any(strategy.rereads_tasks for strategy in self.strategies):
            return 0
        total = 0.0
        with RngStream("measuring").active():
            for task in self.run.tasks:
                sample = task.train[:: math.ceil(len(task.train) / ROWS_MEASURED)]
                total += _bytes(stored_examples.stored(sample, self.network.pretrained)) * len(task.train) / len(sample)
        return round(total)

    def _early_stopping(
        self, task: Task, examples: Sequence[Example], validate: Callable[[Task], float]
    ) -> EarlyStopping | None:
        """A strategy that trains on earlier tasks again is judged on those too."""
        if task.settings.patience is None:
            return None
        trained = {example.task for example in examples}
        earlier = [other for other in self.run.tasks[:-1] if other in trained and other.settings.patience]
        judged = [task, *(other for other in earlier if other.validation)]

        def score() -> float:
            if one_scale(Scale.of(own, own.validation) for own in judged):
                return fmean(map(validate, judged))
            return scale_free((own.metrics[0], own.metrics[0].oriented(validate(own))) for own in judged)

        return EarlyStopping(self.network, task.settings.patience, score)


def _bytes(state: Any) -> int:
    if isinstance(state, Tensor):
        return state.nbytes
    if isinstance(state, dict | list | tuple):
        return sum(map(_bytes, state.values() if isinstance(state, dict) else state))
    return 0
