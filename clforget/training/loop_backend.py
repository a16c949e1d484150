"""What strategies need of the training loop that they run in."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from clforget.hookspecs import STRATEGY_HOOKS
from clforget.models.network import Network
from clforget.models.quantized import QuantizedWeight
from clforget.training.loss_scaling import LossScaler
from clforget.utils import distributed


class LoopBackend:
    """clforget's own loop, on one process or under torchrun. Another loop overrides what it does differently."""

    name = "clforget's loop"
    #: A strategy with any other hook is refused before training.
    hooks: Collection[str] = frozenset(STRATEGY_HOOKS)

    #: In fp16.
    scaler: LossScaler | None = None

    def backward(self, loss: Tensor) -> None:
        if self.scaler:
            self.scaler.backward(loss)
        else:
            loss.backward()

    def gradients(self, loss: Tensor, weights: Sequence[Tensor], *, retain_graph: bool) -> Sequence[Tensor | None]:
        """They are returned, and not added to `.grad`."""
        if self.scaler:
            return self.scaler.gradients(loss, weights)
        return torch.autograd.grad(loss, weights, retain_graph=retain_graph, allow_unused=True)

    def average_gradients(self, network: Network) -> None:
        """Over the processes."""
        if distributed.world_size() > 1:
            distributed.all_reduce_mean([weight.grad for weight in network.parameters() if weight.grad is not None])

    def synchronize_weights(self, network: Network) -> None:
        """Each process has BatchNorm statistics of its own share, and a GPU's sums are not the same twice."""
        if distributed.world_size() > 1:
            weights = network.distinct_state().values()
            distributed.broadcast_from_main([weight for weight in weights if not isinstance(weight, QuantizedWeight)])
