"""What a strategy can see of, and add to, one step of training."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from clforget.models.output import Output
from clforget.tasks.task import Batch, Task
from clforget.training.run import Run


class Step:
    """A micro-batch and its forward pass. The update hooks get the last micro-batch of their update.

    Treat a loss here as a mean over this micro-batch. The step weighs it by the micro-batch's share of the
    update, so a strategy needs no code for gradient accumulation.
    """

    def __init__(self, run: Run, output: Output, share: float, terms: dict[str, Tensor]) -> None:
        self.run = run
        self.output = output
        #: The task's own loss.
        self.loss = output.loss
        self._share = share
        self._terms = terms
        self._gradient: dict[str, Tensor] | None = None

    @property
    def task(self) -> Task:
        return self.run.tasks[-1]

    @property
    def batch(self) -> Batch:
        return self.output.batch

    @property
    def logits(self) -> Tensor:
        return self.output.logits

    @property
    def representation(self) -> Tensor:
        return self.output.representation

    @property
    def gradient(self) -> Mapping[str, Tensor]:
        """The gradient of `loss` alone for each of `run.trainable()`, free of other terms and micro-batches."""
        if self._gradient is None:
            raise RuntimeError("step.gradient exists only in after_backward; elsewhere, read each weight's .grad")
        return self._gradient

    def forward(
        self,
        batch: Batch | None = None,
        *,
        weights: Mapping[str, Tensor] | None = None,
        head: Task | None = None,
    ) -> Output:
        """A further pass: on another batch, with other weights in place, or through another task's head."""
        batch = self.batch if batch is None else batch
        if head is not None and head.head is not None:
            batch = replace(batch, heads=((head.head, head.kind),), head_index=torch.zeros_like(batch.head_index))
        return self.run.forward(batch, weights)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a loss from a further pass."""
        if loss.requires_grad:  # a frozen model has nothing to train for the kinds that its own head answers
            (loss * self._share).backward()

    def add_gradient(self, gradient: Mapping[str, Tensor], scale: float = 1.0) -> None:
        """Add `scale` times a gradient that was worked out by hand, by the names of `run.trainable()`."""
        if gradient:
            weights = self.run.trainable()
            totals = [weights[name].grad for name in gradient]
            torch._foreach_add_(totals, list(gradient.values()), alpha=scale * self._share)  # type: ignore[arg-type]

    def log(self, name: str, value: Tensor) -> None:
        """Record a term as `loss/<name>`. It stays on the device until the loop next reads its losses."""
        self._terms[name] = self._terms.get(name, 0.0) + value.detach() * self._share
