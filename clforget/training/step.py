"""What a strategy can see of, and add to, one step of training."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.models.layers.perturbation import embeddings, example_norms, perturbed
from clforget.models.output import Output
from clforget.tasks.task import Batch, Example, Task
from clforget.training.loop_backend import LoopBackend
from clforget.training.ops.penalty import pull_towards, total_norm
from clforget.training.run import Run
from clforget.utils import distributed


class Step:
    """A micro-batch and its forward pass. The update hooks get the last micro-batch of their update.

    Treat a loss here as a mean over this micro-batch. The step weighs it by the micro-batch's share of the
    update, so a strategy needs no code for gradient accumulation.
    """

    def __init__(
        self, run: Run, backend: LoopBackend, output: Output | None, share: float, terms: dict[str, Tensor]
    ) -> None:
        self.run = run
        if output is not None:
            self.output = output
        self._backend = backend
        self._extra_losses: list[Tensor] = []
        self._share = share
        self._terms = terms
        self._gradient: dict[str, Tensor] | None = None
        self._gradient_is_reduced, self._forwarded_a_shard = distributed.world_size() == 1, False

    @cached_property
    def output(self) -> Output:
        """The `Output` of the batch's forward pass."""
        with torch.enable_grad():  # the first to ask may be a hook that has it off
            return self._first_pass()

    @cached_property
    def loss(self) -> Tensor:
        """The task's own loss, from its kind's `losses`."""
        with torch.enable_grad():
            return self.output.loss

    @property
    def task(self) -> Task:
        """The task that is being trained."""
        return self.run.tasks[-1]

    @property
    def batch(self) -> Batch:
        """A `Batch`. Its `targets` has each example's, and its `classes` are equal where labels are."""
        return self.output.batch

    @property
    def examples(self) -> Sequence[Example]:
        """Those of the batch, in its order. `output.example_index` says which one each row of `logits` is from."""
        if self.run._network.replayable:
            raise UserError("a replayed step cannot read step.examples. Set replayable = False in the strategy.")
        return self.batch._examples

    @property
    def logits(self) -> Tensor:
        """Those of `output`. A batch that mixes generation with classification has none."""
        return self.output.logits

    @property
    def representation(self) -> Tensor:
        """What a head reads of each example."""
        return self.output.representation

    @property
    def gradient(self) -> Mapping[str, Tensor]:
        """The gradient of `loss` alone for each of `run.trainable()`, free of other terms and micro-batches."""
        if self._gradient is None:
            raise RuntimeError("step.gradient exists only in after_backward; elsewhere, read each weight's .grad")
        if not self._gradient_is_reduced:
            distributed.all_reduce_mean(list(self._gradient.values()))
            self._gradient_is_reduced = True
        return self._gradient

    def brought(self, name: str) -> Batch | None:
        """The batch that `run.bring` asked for with this micro-batch, unless it had no examples."""
        return self.batch.brought.get(name)

    @property
    def embeddings(self) -> Tensor:
        """The batch's word embeddings as they are laid out, or its pixels: the shape of an `embedding_delta`."""
        return embeddings(self.run._network, self.batch)

    def example_norms(self, values: Tensor) -> Tensor:
        """For `values` shaped like `embeddings`, the norm of each example's part, which broadcasts against them."""
        return example_norms(self.run._network, self.batch, values)

    def total_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The Euclidean norm of them all together, without a gradient."""
        return total_norm(tensors)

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
        self._forwarded_a_shard |= batch.shard_indices is not None
        if head is not None and head.head is not None:
            batch = batch.through_head(head)
        with perturbed(self.run._network, batch, embedding_delta) as batch:
            return self.run.forward(batch, weights, dropout=dropout)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a loss from a further pass."""
        if loss.requires_grad:  # a frozen model has nothing to train for the kinds that its own head answers
            self._backend.backward(loss * self._share)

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
        weights, scale = self.run.trainable() if anchor else {}, strength * self._share
        if self.run._network.in_place:  # the user's loop may have frozen a weight since
            anchor = {key: value for key, value in anchor.items() if key in weights}
        if anchor:
            importances = None if importance is None else [importance[key] for key in anchor]
            distance = pull_towards([weights[key] for key in anchor], list(anchor.values()), importances, scale)
            self.log(name, strength / 2 * distance)

    def log(self, name: str, value: Tensor) -> None:
        """Record a term as `loss/<name>`. It stays on the device until the loop next reads its losses."""
        self._terms[name] = self._terms.get(name, 0.0) + value.detach() * self._share

    def _first_pass(self) -> Output:
        """For a step that was given no output."""
        raise NotImplementedError

    def _replace_output(self, output: Output) -> None:
        self.output = output
        vars(self).pop("loss", None)

    def _backward_in_two_parts(self, loss: Tensor, trainable: Mapping[str, torch.nn.Parameter]) -> None:
        """The task's loss goes first and alone, so that its part is kept as `gradient`."""
        weights = [weight for weight in self.run._network.parameters() if weight.requires_grad]
        extras, task_gradient = [term for term in self._extra_losses if term.requires_grad], {}
        if loss.requires_grad:
            found = self._backend.gradients(loss, weights, retain_graph=bool(extras))
            task_gradient = {weight: part for weight, part in zip(weights, found, strict=True) if part is not None}
        for weight, part in task_gradient.items():
            if weight.grad is None:
                weight.grad = torch.mul(part, self._share, out=torch.empty_like(weight))
            else:
                weight.grad.add_(part, alpha=self._share)
        self._gradient = {
            name: task_gradient[w] if w in task_gradient else torch.zeros_like(w) for name, w in trainable.items()
        }
        if extras:
            self.backward(sum(extras[1:], extras[0]))

    def _end_accumulation(self) -> None:
        """From here on, what a hook adds counts once for the whole update."""
        self._share, self._gradient, self._forwarded_a_shard = 1.0, None, False
