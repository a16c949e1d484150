"""A `Network` whose weights belong to a user's model. It changes neither their dtypes nor their device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clforget.errors import UserError
from clforget.models.live.base import LiveModel, replaced
from clforget.models.network import Network
from clforget.models.output import Output
from clforget.tasks.task import Batch, Task


class LiveNetwork(Network):
    pretrained: LiveModel

    def __init__(self, model: LiveModel, device: torch.device) -> None:
        super().__init__(model, device, in_place=True)
        self.is_sharded, self.few_shapes = model.is_sharded, False
        self._copies, self._came_trainable = {}, []
        #: Whether the pass that is running is ours, and not the user's.
        self.in_own_pass = False
        self.has_trained = False

    def base_model(self) -> Network:
        if self.pretrained.tuned_from:
            return super().base_model()
        if self.has_trained:
            raise UserError("the base model is gone once your loop has trained. Ask for its samples in before_task.")
        return self

    def make_head(self, task: Task) -> None:
        """The user's model has all of its outputs."""

    def replace_heads(self, body: nn.Module, width: int) -> None:
        raise UserError("it replaces the model's head, so the model could not be saved. Use clforget.run.")

    def prepare_weights(self, *, for_training: bool) -> None:
        self.pretrained.mirror_layers()
        self.eval()

    def train(self, mode: bool = True) -> "LiveNetwork":
        return nn.Module.train(self, mode)

    def forward(self, batch: Batch) -> Output:
        with replaced(self, "in_own_pass", True), self._own_checkpointing():
            return self.pretrained.through_root(partial(super().forward, batch), _tensors_of)

    def gradients(self, loss: Tensor, weights: Sequence[Tensor], *, retain_graph: bool) -> Sequence[Tensor | None]:
        if not self.is_sharded:
            return super().gradients(loss, weights, retain_graph=retain_graph)
        loss.backward(retain_graph=retain_graph)  # only this passes through FSDP's hooks
        found = [weight.grad for weight in weights]
        self.pretrained.root.zero_grad()
        return found

    @property
    def recomputes(self) -> bool:
        return bool(self._checkpointed())

    @recomputes.setter
    def recomputes(self, _: bool) -> None:
        """The user's loop decides."""

    def set_gradient_checkpointing(self, wanted: bool) -> None:
        """The user's loop decides."""

    def _checkpointed(self) -> list[Any]:
        return [module for module in self.backbone.modules() if vars(module).get("gradient_checkpointing")]

    @contextmanager
    def _own_checkpointing(self) -> Iterator[None]:
        """The user's way would recompute a layer without the weights that a strategy put in for this pass."""
        recompute = partial(checkpoint, use_reentrant=False, context_fn=self._recomputation)
        with ExitStack() as stack:
            for module in self._checkpointed():
                stack.enter_context(replaced(module, "_gradient_checkpointing_func", recompute))
            yield


def _tensors_of(output: Output) -> list[Tensor]:
    return [output.representation, *(own.logits for own in output._answers if isinstance(own.logits, Tensor))]
