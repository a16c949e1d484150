"""A-GEM (Chaudhry et al., 2019).

With g the update's gradient and r that of a batch from the buffer: if g·r < 0, then g ← g − (g·r / r·r) r   (Eq. 11).

The buffer has a fixed size, where Avalanche's grows with each task.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from clforget import ReplayBuffer, Run, Step, Strategy, Task, hookimpl, option


class AGEM(Strategy):
    """Keep a few examples of earlier tasks, and take out of the gradient what would raise their loss."""

    name = "agem"
    checkpoint_version = 1
    acts_on = "shared"
    protects = True
    keeps_examples = True
    replayable = True

    size: int = option(500, "examples kept, over all tasks", at_least=1)
    samples: int = option(
        16, "kept examples that each reference gradient is computed from", at_least=1, search=[16, 32, 64]
    )

    @hookimpl
    def batch_examples(self, run: Run) -> None:
        run.bring(self.name, ReplayBuffer(self.state).sample(self.samples))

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

    @hookimpl
    def after_task(self, task: Task) -> None:
        ReplayBuffer(self.state).add(task.train, self.size)


def dot(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    return torch.stack([x.flatten() @ y.flatten() for x, y in zip(a, b, strict=True)]).sum()


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(AGEM)
