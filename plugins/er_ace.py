"""Experience replay with an asymmetric cross-entropy, ER-ACE (Caccia et al., 2022).

A new example's softmax leaves out the old classes that are not in its batch, so new classes do not push the old ones
away. Replayed examples have a softmax over all classes, and their mean loss is added.

The loss is twice Avalanche's, which takes the mean of the two terms.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import ReplayBuffer, Run, Step, Task, UserError, hookimpl

from ._old_outputs import old_outputs
from .replay import Replay


class ERACE(Replay):
    """Replay a few examples, and let only those decide between old and new classes."""

    name = "er_ace"
    checkpoint_version = 1
    shardable = False

    @hookimpl
    def check_task(self, task: Task) -> None:
        if task.head != "shared" or not task.classes:
            raise UserError("it is for classes that share a head. Use heads: shared, or replay.")

    @hookimpl
    def before_task(self, run: Run) -> None:
        super().before_task(run)
        self.is_old = torch.tensor(old_outputs(run), device=run.device)

    @hookimpl
    def batch_examples(self, run: Run) -> None:  # type: ignore[override]
        run.bring(self.name, ReplayBuffer(self.state).sample(self.per_batch))

    @hookimpl
    def adjust_logits(self, step: Step) -> Tensor | None:
        if step.brought(self.name) is None:
            return None
        return step.logits.masked_fill(self.is_old.index_fill(0, step.batch.targets.long(), False), -torch.inf)

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        return None if (batch := step.brought(self.name)) is None else {"er_ace": step.forward(batch).loss}


@hookimpl
def register_strategies(register: Callable[[type[Replay]], None]) -> None:
    register(ERACE)
