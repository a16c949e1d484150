"""The hooks of one update in a user's loop. The loss stays the user's own, unless a strategy changes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.hookspecs import STRATEGY_HOOKS
from clforget.integrations.protection.batches import read_batch
from clforget.integrations.protection.step import Contents, ExternalStep, MicroBatch
from clforget.models.live.network import LiveNetwork
from clforget.models.network import Network
from clforget.strategy import Strategy
from clforget.tasks.task import Example, Task
from clforget.training.loop_backend import LoopBackend
from clforget.training.session import Session
from clforget.utils import distributed
from clforget.utils.sharding import local_shard

#: Those that are called for each micro-batch.
BATCH_HOOKS = ("batch_examples", "adjust_logits", "loss_weights", "extra_loss", "after_backward")


class ExternalBackend(LoopBackend):
    name = "a loop that is not clforget's"
    hooks = frozenset(STRATEGY_HOOKS) - {"eval_weights"}

    def __init__(self) -> None:
        self.run_backward: Callable[[Tensor], None] = Tensor.backward

    def backward(self, loss: Tensor) -> None:
        self.run_backward(loss)

    def synchronize_weights(self, network: Network) -> None:
        if not network.is_sharded:
            super().synchronize_weights(network)


class ExternalSession(Session):
    """Where several processes train, a strategy sees the examples of them all, as it does in our own loop."""

    network: LiveNetwork
    backend: ExternalBackend

    def __init__(
        self, network: LiveNetwork, strategies: Sequence[Strategy], seed: int, references: Sequence[Task]
    ) -> None:
        super().__init__(network, strategies, ExternalBackend(), seed, references)
        self.reads_batches = any(map(self.hooks.implemented, BATCH_HOOKS))
        #: Whether the processes' gradients are averaged here. DDP allows one backward pass for each of its own forward.
        self.averages_gradients = self.reads_batches and not network.is_sharded
        #: Why the user's loss cannot be replaced by ours, if it cannot.
        self.own_loss: str | None = None
        #: The loss terms of the update so far.
        self.terms: dict[str, Tensor] = {}
        self._states: list[Tensor] = []
        self._step: ExternalStep | None = None
        self._unused: list[Tensor] = []
        self._numbers = count()

    def note_states(self, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        """A forward hook, which keeps what the user's pass computed for a strategy that reads the step's output."""
        if torch.is_grad_enabled() and not self.network.in_own_pass:
            self._states.append(self.network.pretrained.states_of(arguments, output))

    def plan(self, batches: Sequence[Mapping[str, Any]], share: float = 1.0) -> list[MicroBatch]:
        """For micro-batches that are together `share` of an update."""
        micro_batches = [MicroBatch(partial(self._read, dict(batch)), share / len(batches)) for batch in batches]
        if self.reads_batches:
            for contents in (micro_batch.contents for micro_batch in micro_batches):
                if contents.given:
                    contents.examples, contents.brought = self.examples(contents.given)
            weights = [self._weight(micro_batch.contents.examples) for micro_batch in micro_batches]
            own = sum(self._weight(micro_batch.contents.given) for micro_batch in micro_batches)
            for micro_batch, weight in zip(micro_batches, weights, strict=True) if own else ():
                micro_batch.share, micro_batch.own_share = share * weight / sum(weights), own / sum(weights)
        return micro_batches

    def backward_with(self, loss: Tensor, micro_batch: MicroBatch) -> None:
        """`loss` is the user's, already scaled for its share of the update."""
        network, states, self._states = self.network, self._states, []
        network.training = network.backbone.training = network.pretrained.original.training
        shards = all(strategy.shardable for strategy in self.strategies)
        step = ExternalStep(self.run, self.backend, micro_batch, states, self.terms, shards_brought=shards)
        if not self.reads_batches or not micro_batch.contents.given:
            self.backend.backward(loss)
            self._step = step if not self.reads_batches else self._step or step
            return
        loss = self._task_loss(loss, step, micro_batch)
        self.add_extra_losses(step)
        if self.hooks.implemented("after_backward"):
            step._backward_in_two_parts(loss / micro_batch.share, self.run.trainable())
            self._give_all_gradients()
            self.hooks.call("after_backward", step=step)
        else:
            self.backend.backward(loss + micro_batch.share * sum(step._extra_losses) if step._extra_losses else loss)
        self._step, self._states = step, []

    def before_optimizer(self, loss_scale: float = 1.0) -> None:
        """In fp16, the gradients come and go multiplied by `loss_scale`."""
        if self._step is None:
            raise UserError("call backward(loss, batch) before before_update().")
        step, self.network.has_trained = self._step, True
        step._end_accumulation()
        if self.averages_gradients and distributed.world_size() > 1:
            self._give_all_gradients()  # so that all processes exchange the same ones
            self._average_gradients()
        if self.hooks.implemented("before_update"):
            self._give_all_gradients()
            with self._unscaled(loss_scale):
                self.hooks.call("before_update", step=step)
            if step._forwarded_a_shard and not self.network.is_sharded:
                self._average_gradients()
        for weight in self._unused:  # with a gradient of 0, the user's optimiser would decay it
            if weight.grad is not None and not self._has_any(weight.grad):
                weight.grad = None
        self._unused = []

    def after_optimizer(self, *, skipped: bool = False) -> dict[str, Tensor]:
        """Returns the update's loss terms. fp16 `skipped` an update whose gradients overflowed."""
        step, self._step = self._step, None
        if step is not None and not skipped:
            self.after_update(step)
        self.network.auxiliary.zero_grad()  # they are no part of the user's model
        terms, self.terms = self.terms, {}
        return terms

    def trained_weights(self) -> list[Tensor]:
        """Those of the user's model too, which may have more than its view."""
        weights = dict.fromkeys([*self.network.pretrained.root.parameters(), *self.network.parameters()])
        return [weight for weight in weights if weight.requires_grad]

    def _read(self, batch: Mapping[str, Any]) -> Contents:
        task, model = self.run.tasks[-1], self.network.pretrained
        if model.task_kind is None:
            raise UserError(f"it reads examples, and clforget cannot read those of {model.name}.")
        own = read_batch(model, task.kind.name, batch)
        ranks = distributed.all_gather_dict({distributed.rank(): [(row.input, row.target) for row in own.rows]})
        rows = [row for rank in sorted(ranks) for row in ranks[rank]]
        given = [Example(task, f"batch:{next(self._numbers)}", target, (input_,), 0) for input_, target in rows]
        first = sum(len(ranks[rank]) for rank in range(distributed.rank()))
        return Contents(own, given, range(first, first + len(own.rows)), given)

    def _weight(self, examples: Sequence[Example]) -> float:
        weights = (example.task.kind.example_weight(self.network.pretrained, example) for example in examples)
        return sum(1.0 if weight is None else weight for weight in weights)

    def _task_loss(self, loss: Tensor, step: ExternalStep, micro_batch: MicroBatch) -> Tensor:
        added = micro_batch.contents.added
        if self.reshape_loss(step) or added is None:
            if self.own_loss:
                raise UserError(f"a strategy changes the examples that the loss is of, and {self.own_loss}.")
            return micro_batch.share * step.loss
        loss = loss if micro_batch.own_share == 1 else micro_batch.own_share * loss
        if not added:
            return loss
        batch = self.network.collate(added, sharded=True)
        share = batch.total_weight / self._weight(micro_batch.contents.examples)
        step.log("replayed", replayed := share * self.network(batch).loss)
        return loss + micro_batch.share * replayed

    def _give_all_gradients(self) -> None:
        """A weight that this batch did not use has none, yet strategies may add to it."""
        for weight in self.trained_weights():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
                self._unused.append(weight)

    def _average_gradients(self) -> None:
        distributed.all_reduce_mean([weight.grad for weight in self.trained_weights() if weight.grad is not None])

    def _has_any(self, gradient: Tensor) -> bool:
        found = local_shard(gradient).any().float()
        if self.network.is_sharded:
            distributed.all_reduce_sum([found])
        return bool(found)

    @contextmanager
    def _unscaled(self, scale: float) -> Iterator[None]:
        """The scale is a power of 2, so nothing is rounded. The user's scaler can unscale only once an update."""
        gradients = [local_shard(weight.grad) for weight in self.trained_weights()] if scale != 1 else []
        scaled_backward, self.backend.run_backward = self.backend.run_backward, Tensor.backward
        for gradient in gradients:
            gradient.div_(scale)
        try:
            yield
        finally:
            self.backend.run_backward = scaled_backward
            for gradient in gradients:
                gradient.mul_(scale)
