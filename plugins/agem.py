"""A-GEM (Chaudhry et al., 2019).

With g the update's gradient and r that of a batch from the buffer: if g·r < 0, then g ← g − (g·r / r·r) r   (Eq. 11).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from clforget import Run, Step, Strategy, hookimpl, option

from ._memory import Remembering


class AGEM(Remembering):
    """Keep a few examples of earlier tasks, and take out of the gradient what would raise their loss."""

    name = "agem"
    checkpoint_version = 1
    acts_on = "shared"
    replayable = True

    samples: int = option(
        16, "kept examples that each reference gradient is computed from", at_least=1, search=[16, 32, 64]
    )

    @hookimpl
    def batch_examples(self, run: Run) -> None:
        run.bring(self.name, self.recalled(self.samples))

    @hookimpl
    def before_update(self, step: Step) -> None:
        weights, recalled = step.run.trainable(), step.brought(self.name)
        if not weights or recalled is None:
            return
        loss = step.forward(recalled).loss
        if not loss.requires_grad:  # these examples pass no weight that trains
            return
        r = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        g = [weight.grad for weight in weights.values() if weight.grad is not None]
        share = -dot(g, r).clamp_max(0) / dot(r, r).clamp_min(1e-30)
        step.add_gradient(dict(zip(weights, torch._foreach_mul(r, share), strict=True)))


def dot(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    return torch.stack([x.flatten() @ y.flatten() for x, y in zip(a, b, strict=True)]).sum()


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(AGEM)
