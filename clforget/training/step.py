"""What a strategy can see of, and add to, one step of training."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from clforget.models.embeddings import embeddings, example_norms, perturbed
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

    @property
    def embeddings(self) -> Tensor:
        """The batch's word embeddings as they are laid out, or its pixels: the shape of an `embedding_delta`."""
        return embeddings(self.run._network, self.batch)

    def example_norms(self, values: Tensor) -> Tensor:
        """For `values` shaped like `embeddings`, the norm of each example's part, which broadcasts against them."""
        return example_norms(self.run._network, self.batch, values)

    def forward(
        self,
        batch: Batch | None = None,
        *,
        weights: Mapping[str, Tensor] | None = None,
        head: Task | None = None,
        embedding_delta: Tensor | None = None,
        dropout: bool = True,
    ) -> Output:
        """A further pass: on another batch, with other weights or moved embeddings, or through another task's head."""
        batch = self.batch if batch is None else batch
        if head is not None and head.head is not None:
            batch = replace(batch, heads=((head.head, head.kind),), head_index=torch.zeros_like(batch.head_index))
        with perturbed(self.run._network, batch, embedding_delta) as batch:
            return self.run.forward(batch, weights, dropout=dropout)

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

    def add_penalty(
        self, name: str, strength: float, anchor: Mapping[str, Tensor], importance: Mapping[str, Tensor] | None = None
    ) -> None:
        """In `before_update`: add (λ/2) Σ Ω (θ − θ*)² over the anchor's weights, by its gradient λ Ω (θ − θ*)."""
        if anchor:
            weights = self.run.trainable()
            drift = torch._foreach_sub([weights[key].detach() for key in anchor], list(anchor.values()))
            pull = drift if importance is None else torch._foreach_mul(drift, [importance[key] for key in anchor])
            self.add_gradient(dict(zip(anchor, pull, strict=True)), strength)
            torch._foreach_mul_(drift, pull)
            self.log(name, strength / 2 * torch.stack(torch._foreach_norm(drift, 1)).sum())

    def log(self, name: str, value: Tensor) -> None:
        """Record a term as `loss/<name>`. It stays on the device until the loop next reads its losses."""
        self._terms[name] = self._terms.get(name, 0.0) + value.detach() * self._share
