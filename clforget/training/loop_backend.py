"""What strategies need of the training loop that they run in."""

from collections.abc import Collection

from torch import Tensor

from clforget.hookspecs import STRATEGY_HOOKS
from clforget.models.network import Network
from clforget.utils import distributed


class LoopBackend:
    """clforget's own loop, on one process or under torchrun. Another loop overrides what it does differently."""

    name = "clforget's loop"
    #: A strategy with any other hook is refused before training.
    hooks: Collection[str] = frozenset(STRATEGY_HOOKS)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def average_gradients(self, network: Network) -> None:
        """Over the processes."""
        if distributed.world_size() > 1:
            distributed.all_reduce_mean([weight.grad for weight in network.parameters() if weight.grad is not None])

    def synchronize_weights(self, network: Network) -> None:
        """Each process has BatchNorm statistics of its own share, and a GPU's sums are not the same twice."""
        if distributed.world_size() > 1:
            distributed.broadcast_from_main(list(network.distinct_state().values()))
