"""Elastic weight consolidation (Kirkpatrick et al., 2017).

The loss gains (λ/2) Σ F (θ − θ*)², where θ* are the weights that an earlier task left and F is the diagonal of
its Fisher information. The ways to compute F are named as in van de Ven (2025), arXiv:2502.11756.

`sampled` draws each example's label from the model, `exact` weighs all labels by their probabilities, and `empirical`
takes the true one. `batched` squares a batch's mean gradient, as Avalanche does, whose penalty also has no ½. The
Fisher of whole texts is far larger than a classifier's, so lower `strength` to about 10 for a generative model.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from clforget import Example, Run, Step, Strategy, Task, UserError, hookimpl, option


class EWC(Strategy):
    """Hold each weight near its earlier value, as firmly as earlier tasks depend on it."""

    name = "ewc"
    checkpoint_version = 1
    protects = True
    acts_on = "shared"
    replayable = True
    anchored = True

    strength: float = option(1e4, "λ", at_least=0, search=(1e1, 1e7))
    fisher: Literal["sampled", "exact", "empirical", "batched"] = option("sampled", "how F is computed")
    samples: int | None = option(200, "examples that F is computed from; None is all", at_least=1)
    decay: float = option(1.0, "earlier tasks' F is multiplied by this after each task", at_least=0, at_most=1)
    separate: bool = option(False, "keep one F and θ* for each task, not one sum around the latest weights")
    protect: str | None = option(None, "a reference set, treated as a task that came first")

    @property
    def shardable(self) -> bool:  # type: ignore[override]
        return self.fisher != "batched"

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def check_task(self, run: Run, task: Task) -> None:
        protected = [run.reference(name, inputs_only=True) for name in self.references]
        if self.fisher == "exact" and any(earlier.predicts_tokens for earlier in [*protected, task]):
            raise UserError('fisher="exact" would take a pass for each token of the vocabulary. Use "sampled".')
        if self.fisher in ("exact", "empirical") and any(own.kind.compares_examples for own in [*protected, task]):
            raise UserError(f'an embedding alone has no likelihood for fisher="{self.fisher}". Use "sampled".')

    @hookimpl
    def before_task(self, run: Run) -> None:
        if self.protect and len(run.tasks) == 1:
            self.after_task(run, run.reference(self.protect))

    @hookimpl
    def before_update(self, step: Step) -> None:
        for penalty in self.state.get("penalties", []):
            step.add_penalty("ewc", self.strength, penalty["anchor"], penalty["fisher"])

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        if not run.trainable():
            return
        penalties = self.state.setdefault("penalties", [])
        for earlier in penalties:
            torch._foreach_mul_(list(earlier["fisher"].values()), self.decay)
        carried = penalties.pop()["fisher"] if penalties and not self.separate else {}  # its anchor is freed now
        chosen = torch.randperm(len(task.train))[: self.samples].sort().values
        fisher = self.fisher_information(run, task, [task.train[index] for index in chosen.tolist()])
        for name in list(carried):
            fisher[name] += carried.pop(name)
        anchor = {name: weight.detach().clone() for name, weight in run.trainable().items()}
        penalties.append({"anchor": anchor, "fisher": fisher})

    def fisher_information(self, run: Run, task: Task, examples: Sequence[Example]) -> dict[str, Tensor]:
        if self.fisher == "batched":
            return squared_batch_gradients(run, examples, task.settings.batch_size)

        def log_likelihood(logits: Tensor, targets: Tensor) -> Tensor:
            if self.fisher == "exact":
                return task.kind.fisher_terms(logits)
            return task.kind.log_likelihood(logits, task.kind.sample(logits) if self.fisher == "sampled" else targets)

        return run.mean_gradient_power(examples, lambda output: output.map_logits(log_likelihood), power=2)


def squared_batch_gradients(run: Run, examples: Sequence[Example], batch_size: int) -> dict[str, Tensor]:
    """Avalanche's estimate. It squares each batch's mean gradient, so it shrinks as batches grow."""
    weights = run.trainable()
    totals = [torch.zeros_like(weight) for weight in weights.values()]
    for batch in run.batches(examples, batch_size):
        if not (loss := run.forward(batch).loss).requires_grad:  # it passes no weight that trains
            continue
        gradient = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        torch._foreach_addcmul_(totals, gradient, gradient, value=1 / math.ceil(len(examples) / batch_size))
    return dict(zip(weights, totals, strict=True))


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(EWC)
