"""Training on one task's examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from clforget.errors import Diverged
from clforget.tasks.settings import TrainSettings
from clforget.tasks.task import Batch, Example
from clforget.training.hooks import Hooks
from clforget.training.optimizer import Optimizer
from clforget.training.run import Run
from clforget.training.step import Step
from clforget.training.stopping import EarlyStopping

#: Reading a loss makes the host wait for the device, so losses are read only this often.
UPDATES_BETWEEN_READS = 32

#: Called after each update with the number done, the number planned, and the latest task loss that was read.
Progress = Callable[[int, int, float | None], None]


@dataclass
class History:
    #: Each update's loss terms, by name.
    losses: list[dict[str, float]] = field(default_factory=list)
    examples_seen: int = 0


def train(
    run: Run,
    hooks: Hooks,
    examples: Sequence[Example],
    order: torch.Generator,
    progress: Progress,
    stopping: EarlyStopping | None = None,
) -> History:
    """Train the current task on `examples`, shuffled anew for each epoch by `order`."""
    network, settings = run._network, run.tasks[-1].settings
    history = History()
    if not examples or not any(weight.requires_grad for weight in network.parameters()):
        return history
    updates_an_epoch = math.ceil(len(examples) / (settings.batch_size * settings.accumulate))
    updates = settings.updates or settings.epochs * updates_an_epoch
    optimizer = Optimizer(network, run._rates, settings, updates)
    network.train()
    network.set_gradient_checkpointing(settings.gradient_checkpointing)
    unread: list[dict[str, Tensor]] = []
    for number, micro_batches in enumerate(islice(_shuffled(examples, settings, order), updates), 1):
        chosen = [hooks.chained("batch_examples", micro_batch, run=run) for micro_batch in micro_batches]
        batches = [network.collate(micro_batch) for micro_batch in chosen if micro_batch]
        optimizer.schedule(number - 1)
        unread.append(update(run, hooks, optimizer, batches) if batches else {})
        history.examples_seen += sum(map(len, batches))
        validates = stopping is not None and (number % updates_an_epoch == 0 or number == updates)
        if len(unread) == UPDATES_BETWEEN_READS or number == updates or validates:
            history.losses += _read(unread)
            unread = []
        progress(number, updates, history.losses[-1].get("task") if history.losses else None)
        if stopping and validates and stopping.should_stop():
            break
    if stopping:
        stopping.return_to_best()
    network.eval().set_gradient_checkpointing(False)
    return history


def update(run: Run, hooks: Hooks, optimizer: Optimizer, batches: Sequence[Batch]) -> dict[str, Tensor]:
    """One update, and its loss terms. Nothing here reads from the device or does work that depends on values."""
    terms: dict[str, Tensor] = {}
    for batch in batches:
        step = Step(run, run._network(batch), batch.size / sum(batch.size for batch in batches), terms)
        step.log("task", step.loss)
        extras = [term for result in hooks.call("extra_loss", step=step) for term in result.items()]
        for name, term in extras:
            step.log(name, term)
        _backward(step, [term for _, term in extras], optimizer, apart=hooks.implemented("after_backward"))
        hooks.call("after_backward", step=step)
    step._share, step._gradient = 1.0, None
    hooks.call("before_update", step=step)
    optimizer.step()
    hooks.call("after_update", step=step)
    optimizer.clear()
    return terms


def _backward(step: Step, extras: list[Tensor], optimizer: Optimizer, *, apart: bool) -> None:
    """Add the micro-batch's gradient. With `apart`, also keep the task loss's own part for `step.gradient`."""
    trainable = step.run.trainable()
    if apart:
        extras = [term for term in extras if term.requires_grad]
        own = {}
        if step.loss.requires_grad:
            found = torch.autograd.grad(step.loss, optimizer.weights, retain_graph=bool(extras), allow_unused=True)
            own = {weight: part for weight, part in zip(optimizer.weights, found, strict=True) if part is not None}
        for weight, part in own.items():
            if weight.grad is None:
                weight.grad = torch.mul(part, step._share, out=torch.empty_like(weight))
            else:
                weight.grad.add_(part, alpha=step._share)
        step._gradient = {name: own[w] if w in own else torch.zeros_like(w) for name, w in trainable.items()}
        if extras:
            step.backward(sum(extras[1:], extras[0]))
    else:
        step.backward(sum(extras, step.loss))
    for weight in trainable.values():
        if weight.grad is None:  # unused by this batch, yet strategies may add to it
            weight.grad = torch.zeros_like(weight)


def _shuffled(
    examples: Sequence[Example], settings: TrainSettings, order: torch.Generator
) -> Iterator[list[list[Example]]]:
    """Each update's micro-batches, epoch after epoch. An epoch's last one may be short, and is never dropped."""
    while True:
        permutation = torch.randperm(len(examples), generator=order)
        for indices in permutation.split(settings.batch_size * settings.accumulate):
            yield [[examples[index] for index in part.tolist()] for part in indices.split(settings.batch_size)]


def _read(unread: list[dict[str, Tensor]]) -> list[dict[str, float]]:
    losses = [{name: value.item() for name, value in terms.items()} for terms in unread]
    for terms in losses:
        for name, value in terms.items():
            if not math.isfinite(value):
                raise Diverged(f"training diverged: the {name} loss is {value}. Lower the learning rate.")
    return losses
