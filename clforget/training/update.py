"""One update: the passes, the strategies' hooks and the optimiser."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clforget.tasks.task import Batch
from clforget.training.hooks import Hooks
from clforget.training.optimizer import Optimizer
from clforget.training.run import Run
from clforget.training.step import Step
from clforget.utils import distributed


def update(run: Run, hooks: Hooks, optimizer: Optimizer, batches: Sequence[Batch]) -> dict[str, Tensor]:
    """One update, and its loss terms. Nothing here reads from the device or does work that depends on values."""
    terms: dict[str, Tensor] = {}
    for batch in batches:
        step = Step(run, run._network(batch), batch.size / sum(batch.size for batch in batches), terms)
        for logits in hooks.each("adjust_logits", step=step):
            step._replace_output(step.output._with_logits(logits))
        for weights in hooks.call("loss_weights", step=step):
            step._replace_output(step.output._weighted(weights))
        step.log("task", step.loss)
        extras = [term for result in hooks.call("extra_loss", step=step) for term in result.items()]
        for name, term in extras:
            step.log(name, term)
        _backward(step, [term for _, term in extras], optimizer, apart=hooks.implemented("after_backward"))
        hooks.call("after_backward", step=step)
    distributed.all_reduce_mean(optimizer.gradients())
    step._share, step._gradient, step._passed_a_share = 1.0, None, False
    hooks.call("before_update", step=step)
    if step._passed_a_share:  # what it added is this process's alone
        distributed.all_reduce_mean(optimizer.gradients())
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
