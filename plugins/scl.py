"""Supervised contrastive loss for fine-tuning (Gunel et al., 2021).

On unit representations, with s(i, j) = zᵢ·zⱼ / τ, example i has the loss −log (exp s(i, p) / Σ_{k≠i} exp s(i, k)),
averaged over the others p with its label (Eq. 3). The term is λ times the mean over the batch.

The task's loss keeps its weight of 1. It does not protect earlier tasks.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from clforget import Step, Strategy, Task, UserError, hookimpl, option


class SCL(Strategy):
    """Draw the representations of one label together, and push the others away."""

    name = "scl"
    checkpoint_version = 1
    acts_on = "backbone"
    replayable = True

    strength: float = option(1.0, "λ", at_least=0, search=(0.1, 10))
    tau: float = option(0.3, "τ, the temperature", above=0)

    @hookimpl
    def check_tasks(self, tasks: Sequence[Task]) -> None:
        labelled = [task for task in tasks if task.classes]
        if not labelled:
            raise UserError(f"it contrasts labels, and {tasks[0].kind.name} has none. r3f and coai need none.")
        if all(task.settings.batch_size < 3 for task in labelled):
            raise UserError("it contrasts two examples of a batch with a third. Raise train.batch_size.")

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor]:
        z, classes = normalize(step.representation), step.batch.classes
        itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
        log_p = (z @ z.T / self.tau).masked_fill(itself, torch.finfo(z.dtype).min).log_softmax(1)
        positives = (classes[:, None] == classes[None, :]) & ~itself
        losses = -log_p.where(positives, 0).sum(1) / positives.sum(1).clamp_min(1)
        return {"scl": self.strength * losses.mean()}


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(SCL)
