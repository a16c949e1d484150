"""Training on one task's examples."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from clforget.errors import Diverged
from clforget.models.fast.cpu_matmul import fast_matmul
from clforget.tasks.task import Batch, Example, Task
from clforget.training import cuda_graphs
from clforget.training.augmentation import augmented
from clforget.training.early_stopping import EarlyStopping
from clforget.training.hooks import STEP_HOOKS
from clforget.training.loss_scaling import LossScaler
from clforget.training.no_grad_passes import FeatureCache
from clforget.training.optimizer import Optimizer
from clforget.training.session import Session
from clforget.training.update import update
from clforget.utils import distributed
from clforget.utils.rng import RngStream, derive_seed

log = logging.getLogger(__name__)

#: Reading a loss makes the host wait for the device, so losses are read only this often.
UPDATES_BETWEEN_READS = 32
#: A loss a token that no working model has: guessing among a million tokens costs 14.
RUINED_LOSS = 25.0

#: Called after each update with the number done, the number planned, and the latest task loss that was read.
Progress = Callable[[int, int, float | None], None]


class Loop:
    """The updates of the session's current task, on `examples`."""

    def __init__(self, session: Session, examples: Sequence[Example], stopping: EarlyStopping | None = None) -> None:
        self._session, self._examples, self._stopping = session, examples, stopping
        self._run, self._hooks = run, _ = session.run, session.hooks
        self._network, self._settings = network, settings = session.network, run.tasks[-1].settings
        #: What its random streams are derived from.
        self._seed = session.seed, len(run.tasks)
        self._dropout_rng = RngStream(*self._seed, "dropout", device=run.device)
        self._pending_losses: list[dict[str, Tensor]] = []
        self._features: FeatureCache | None = None
        #: Each update's loss terms, by name.
        self.losses: list[dict[str, float]] = []
        self._scaler = session.backend.scaler = LossScaler() if network.dtype == torch.float16 else None
        self.done = self.planned = self.examples_seen = 0
        if examples and any(weight.requires_grad for weight in network.parameters()):
            self._updates_per_epoch = math.ceil(len(examples) / (settings.batch_size * settings.accumulate))
            self.planned = settings.updates or settings.epochs * self._updates_per_epoch
            self.optimizer = Optimizer(network, run._rates, settings, self.planned)

    def __iter__(self) -> Iterator[None]:
        """Make the task's remaining updates, and yield after each."""
        if not self.planned:
            return
        network, stopping = self._network, self._stopping
        if self.planned >= self._updates_per_epoch and not any(w.requires_grad for w in network.backbone.parameters()):
            self._features = FeatureCache(network)
        network.train().set_gradient_checkpointing(self._settings.gradient_checkpointing)
        update_fn = self._make_update_fn()
        for indices in islice(self._shuffled(), self.done, self.planned):
            self._update(update_fn, indices)
            validates = stopping is not None and (self.done % self._updates_per_epoch == 0 or self.done == self.planned)
            if len(self._pending_losses) == UPDATES_BETWEEN_READS or self.done == self.planned or validates:
                self._read_losses()
            if stopping and validates and stopping.should_stop():
                break
            yield
        if isinstance(update_fn, cuda_graphs.Replayer) and update_fn.rarely_replays:
            log.warning(
                "only %d of %d steps ran from CUDA graphs: their shapes or heads vary too much",
                update_fn.replays,
                update_fn.calls,
            )
        if stopping:
            stopping.return_to_best()
        network.eval().set_gradient_checkpointing(False)
        network.rank_rng = None
        if not torch.stack([weight.detach().sum() for weight in self.optimizer.weights]).isfinite().all():
            raise Diverged("training diverged: the weights are not finite. Lower the learning rate.")
        self._check_last_update()

    def make_batch(self, examples: Sequence[Example]) -> Batch | None:
        """Collate a micro-batch, on the CPU. Under a frozen backbone it has cached features in place of inputs."""
        network = self._network
        examples, further = self._session.examples(examples)
        if not examples:
            return None
        bucketed = network.few_shapes and network.replayable
        tasks, read = {example.task for example in examples}, augmented(network.pretrained, examples)
        if self._features and self._features.has(read) and not any(map(_reads_more, tasks)):
            hooks_need_inputs = any(map(self._hooks.implemented, STEP_HOOKS))
            batch = network.collate(read, with_inputs=hooks_need_inputs)
            batch = replace(batch, features=self._features.of(read).to(network.device))
        else:
            batch = network.collate(read, bucketed=bucketed, sharded=True)
        brought = {n: network.collate(augmented(network.pretrained, e), bucketed=bucketed) for n, e in further.items()}
        return replace(batch, brought=brought, _examples=tuple(examples))

    def state_dict(self) -> dict[str, Any]:
        """Between updates: all that the next depend on, but for the weights and what the strategies hold."""
        self._read_losses()
        return {
            "done": self.done,
            "losses": self.losses,
            "examples_seen": self.examples_seen,
            "optimizer": self.optimizer.state_dict(),
            "streams": [stream.position() for stream in self._streams()],
            "stopping": self._stopping and self._stopping.saved(),
            "loss_scale": self._scaler and [self._scaler.scale, self._scaler.good_passes],
            "training": [weight.requires_grad for weight in self._network.parameters()],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.done, self.losses, self.examples_seen = saved["done"], saved["losses"], saved["examples_seen"]
        self.optimizer.load_state_dict(saved["optimizer"])
        for stream, position in zip(self._streams(), saved["streams"], strict=True):
            stream.seek(position)
        if self._scaler:
            self._scaler.scale, self._scaler.good_passes = saved["loss_scale"]
        if self._stopping:
            self._stopping.restore(saved["stopping"])
        for weight, trains in zip(self._network.parameters(), saved["training"], strict=True):
            weight.requires_grad_(trains)

    def _check_last_update(self) -> None:
        """No later loss shows what it did, and a ruined model that generates would only be given a low score."""
        examples = [example for example in self._examples[-self._settings.batch_size :] if example.task.predicts_tokens]
        first = next((terms["task"] for terms in self.losses if terms), None)
        if examples and first is not None:
            with torch.no_grad(), RngStream("checking", device=self._run.device).active():
                loss = float(self._network(self._network.collate(examples)).loss)
            if not loss <= max(RUINED_LOSS, 2 * first):
                raise Diverged(f"training diverged: the loss ended at {loss:.3g}. Lower the learning rate.")

    def _streams(self) -> list[RngStream]:
        return [self._dropout_rng, *self._hooks.streams(in_step=False), *self._hooks.streams(in_step=True)]

    def _make_update_fn(self) -> cuda_graphs.Work:
        update_fn = partial(update, self._session, self.optimizer)
        if not self._settings.cuda_graphs or (recorder := cuda_graphs.recorder_for(self._network)) is None:
            return update_fn
        obstacles = [f"{part.name} is not replayable" for part in self._session.strategies if not part.replayable]
        obstacles += ["the model is not replayable"] * (not self._network.pretrained.replayable)
        task = self._run.tasks[-1]
        if self._settings.accumulate > 1 and (task.predicts_tokens or task.kind.labels_tokens):
            obstacles.append("each accumulated micro-batch has its own weight")
        obstacles += ["gradient_checkpointing is on"] * self._settings.gradient_checkpointing
        obstacles += ["fp16 checks every gradient for overflow"] * bool(self._scaler)
        obstacles += ["several processes share them"] * (distributed.world_size() > 1)
        if obstacles:
            if len(self._run.tasks) == 1 and distributed.is_main_process():
                log.warning("steps run eagerly, and not from CUDA graphs: %s", obstacles[0])
            return update_fn
        return cuda_graphs.Replayer(
            update_fn, self._network, recorder, self._hooks.streams(in_step=True), self.optimizer.zero_grad
        )

    def _update(self, update_fn: cuda_graphs.Work, indices: Tensor) -> None:
        if distributed.world_size() > 1:
            # Shares differ in size, so the streams of what is drawn for them would drift apart.
            self._network.rank_rng = RngStream(*self._seed, self.done, distributed.rank(), device=self._run.device)
            self._hooks.reseed_steps(*self._seed, self.done, device=self._run.device)
        with self._dropout_rng.active(), fast_matmul(self._run.device):
            parts = indices.split(self._settings.batch_size)
            batches = [
                b for part in parts if (b := self.make_batch([self._examples[index] for index in part.tolist()]))
            ]
            self.optimizer.set_lr(self.done)
            self._pending_losses.append(update_fn(batches) if batches else {})
        self.examples_seen += sum(map(len, batches))
        self.done += 1

    def _shuffled(self) -> Iterator[Tensor]:
        """Each update's examples, epoch after epoch. An epoch's last may be fewer, and are never dropped."""
        order = torch.Generator().manual_seed(derive_seed(*self._seed, "order"))
        while True:
            permutation = torch.randperm(len(self._examples), generator=order)
            yield from permutation.split(self._settings.batch_size * self._settings.accumulate)

    def _read_losses(self) -> None:
        pending, self._pending_losses = self._pending_losses, []
        terms = [value.to(self._run.device).reshape(()).float() for own in pending for value in own.values()]
        together = torch.stack(terms) if terms else torch.zeros(0)
        distributed.all_reduce_mean([together] if terms else [])
        values = iter(together.tolist())
        for own in pending:
            self.losses.append({name: next(values) for name in own})
            for name, value in self.losses[-1].items():
                if not math.isfinite(value):
                    raise Diverged(f"training diverged: the {name} loss is {value}. Lower the learning rate.")


def _reads_more(task: Task) -> bool:
    """Whether its head needs more than each example's representation."""
    return task.uses_pretrained_head or task.kind.labels_tokens
