"""A model and its strategies, taken from task to task."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from clforget.models.network import Network
from clforget.models.pretrained import Pretrained
from clforget.seeding import Stream, derive_seed
from clforget.strategy import Strategy
from clforget.tasks.task import Task
from clforget.training import loop
from clforget.training.hooks import Hooks
from clforget.training.run import Run


@dataclass
class TaskRecord:
    """What training one task took."""

    losses: list[dict[str, float]]
    examples_seen: int
    seconds: float
    trainable_parameters: int
    state_bytes: int


class Learner:
    """Every random stream is derived from the seed and the task's position, and none carries over. So the
    weights and the strategies' state are all that one task hands to the next."""

    def __init__(
        self,
        pretrained: Pretrained,
        strategies: Sequence[Strategy],
        seed: int,
        device: torch.device,
        references: Sequence[Task] = (),
    ) -> None:
        self.network = Network(pretrained, device)
        self.run = Run(self.network, references)
        self.hooks = Hooks(strategies)
        self._seed = seed
        copies = zip(self.network.backbone.parameters(), pretrained.backbone.parameters(), strict=True)
        originals = dict(copies)
        self.hooks.reseed(seed, "adapt", device=device)
        self.hooks.call("adapt_model", run=self.run)
        self.network.keep_fp32_where_it_trains()
        self.network.to(device).eval()
        self._remember_new_weights(originals)

    def begin(self, task: Task) -> None:
        """Make `task` the current one, with its head. Resuming does only this for the tasks that are done."""
        self.run.tasks.append(task)
        with Stream(self._seed, len(self.run.tasks), "head").active():
            self.network.make_head(task)
        self.network.eval()
        self._remember_new_weights({})

    def learn(self, task: Task, progress: loop.Progress = lambda *_: None) -> TaskRecord:
        self.begin(task)
        run, hooks, place = self.run, self.hooks, (self._seed, len(self.run.tasks))
        hooks.reseed(*place, device=run.device)
        started = time.perf_counter()
        hooks.call("before_task", run=run, task=task)
        examples = hooks.chained("task_examples", task.train, run=run, task=task)
        own_head = tuple(f"backbone.{path}." for path in self.network.pretrained.head_paths)
        trainable = [weight for name, weight in run.trainable(head=False).items() if not name.startswith(own_head)]
        trainable += self.network.auxiliary.parameters()
        with Stream(*place, "dropout", device=run.device).active():
            order = torch.Generator().manual_seed(derive_seed(*place, "order"))
            history = loop.train(run, hooks, examples, order, progress)
        hooks.call("after_task", run=run, task=task)
        if run.device.type == "cuda":
            torch.cuda.synchronize(run.device)
        return TaskRecord(
            losses=history.losses,
            examples_seen=history.examples_seen,
            seconds=time.perf_counter() - started,
            trainable_parameters=sum(weight.numel() for weight in trainable),
            state_bytes=_bytes(self.strategy_states()),
        )

    @contextmanager
    def scoring(self, task: Task) -> Iterator[Network]:
        """The network as it answers `task`: with the strategies' `eval_weights`, and off the training streams."""
        self.hooks.reseed(self._seed, len(self.run.tasks), "scoring", device=self.run.device)
        with torch.no_grad(), Stream("scoring", device=self.run.device).active():
            weights = self.hooks.merged("eval_weights", run=self.run, task=task)
            with self.network.substituted(weights):
                yield self.network

    def changed_weights(self) -> dict[str, Tensor]:
        """The heads, and whatever else differs from its initial value."""
        initial = self.run.initial_weights()
        weights = {name: weight.detach().cpu() for name, weight in self.network.distinct_state().items()}
        return {
            name: weight
            for name, weight in weights.items()
            if name.startswith("heads.") or name not in initial or not torch.equal(weight, initial[name])
        }

    def strategy_states(self) -> dict[str, Any]:
        return {strategy.name: strategy.state for strategy in self.hooks.strategies}

    def restore(self, changed_weights: Mapping[str, Tensor], states: Mapping[str, Any]) -> None:
        self.network.load_distinct_state({**self.run.initial_weights(), **changed_weights})
        for strategy in self.hooks.strategies:
            strategy.state.clear()
            strategy.state.update(states[strategy.name])

    def _remember_new_weights(self, originals: Mapping[Any, Tensor]) -> None:
        """A weight that still equals the pre-trained model's shares its memory."""
        for name, weight in self.network.distinct_state().items():
            if name not in self.run._initial:
                value, original = weight.detach().cpu(), originals.get(weight)
                same = original is not None and original.dtype == value.dtype and torch.equal(original, value)
                self.run._initial[name] = originals[weight].detach() if same else value.clone()


def _bytes(state: Any) -> int:
    if isinstance(state, Tensor):
        return state.nbytes
    if isinstance(state, dict | list | tuple):
        return sum(map(_bytes, state.values() if isinstance(state, dict) else state))
    return 0
