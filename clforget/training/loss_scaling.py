"""Loss scaling for fp16, in which small gradients would round to 0."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from clforget.errors import Diverged
from clforget.utils import distributed

FIRST_SCALE, LEAST_SCALE, LARGEST_SCALE = 2.0**14, 2.0**-4, 2.0**24
#: The scale doubles after this many backward passes without an overflow.
GROWTH_INTERVAL = 500
OVERFLOW = (
    "training diverged: the gradients are not finite in fp16. Lower the learning rate, or set model.precision: fp32."
)


@dataclass
class LossScaler:
    """torch's `GradScaler` leaves `.grad` scaled, and skips an update that overflows.

    Strategies read and add to gradients between passes. So here a backward pass that overflows is made again at half
    the scale, and only true, finite gradients leave it.
    """

    scale: float = FIRST_SCALE
    good_passes: int = 0

    def gradients(self, loss: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor | None]:
        while self.scale >= LEAST_SCALE:
            found = torch.autograd.grad(loss * self.scale, leaves, retain_graph=True, allow_unused=True)
            largest = [part.abs().amax().float() for part in found if part is not None and part.numel()]
            overflow = torch.stack([loss.detach().float(), *largest]).isfinite().logical_not().sum().float()
            distributed.all_reduce_sum([overflow])
            if not overflow:
                gradients = [None if part is None else part / self.scale for part in found]
                self.good_passes += 1
                if self.good_passes % GROWTH_INTERVAL == 0:
                    self.scale = min(2 * self.scale, LARGEST_SCALE)
                return gradients
            self.scale, self.good_passes = self.scale / 2, 0
        raise Diverged(OVERFLOW)

    def backward(self, loss: Tensor) -> None:
        leaves = _leaves_of(loss)
        for leaf, gradient in zip(leaves, self.gradients(loss, leaves), strict=True):
            if gradient is not None and leaf.grad is None:
                leaf.grad = torch.empty_like(leaf).copy_(gradient)  # the fused optimisers need the weight's layout
            elif gradient is not None and leaf.grad is not None:
                leaf.grad += gradient


def _leaves_of(loss: Tensor) -> list[Tensor]:
    """All that `backward` would give a gradient: weights, and a strategy's perturbation too."""
    nodes, seen = [loss.grad_fn], set()
    for node in nodes:
        for following, _ in node.next_functions if node else ():
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return [leaf for node in nodes if (leaf := getattr(node, "variable", None)) is not None]
