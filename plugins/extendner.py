"""ExtendNER (Monaikul et al., 2021): new types of entity, from rows in which the old ones are not marked.

On a token that is tagged O, T² KL(p_previous ‖ p) takes the place of the cross-entropy. The previous model gives the
new tags no probability, nor any other that the rows rule out.

It needs a shared head, and new rows in which the old entities still occur.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import Run, Step, Strategy, Task, UserError, hookimpl, option

from ._old_outputs import old_outputs


class ExtendNER(Strategy):
    """Have the previous model label the entities that the new rows leave out."""

    name = "extendner"
    checkpoint_version = 1
    protects = True
    acts_on = "shared"
    replayable = True
    anchored = True

    strength: float = option(1.0, "weight of the distillation", at_least=0, search=(0.3, 10))
    temperature: float = option(2.0, "T", above=0)

    @hookimpl
    def check_task(self, task: Task) -> None:
        if task.head != "shared" or not task.kind.labels_tokens:
            raise UserError("it is for token-classification with heads: shared. Elsewhere, lwf distils.")

    @hookimpl
    def before_task(self, run: Run, task: Task) -> None:
        is_old = old_outputs(run)
        self.is_old = torch.tensor(is_old, device=run.device)
        self.outside = run.outputs(task)[task.labels.index("O")]
        self.teacher = {name: weight.detach().clone() for name, weight in run.trainable().items() if any(is_old)}

    @hookimpl
    def loss_weights(self, step: Step) -> Tensor | None:
        return 1 - step.output.targets[:, self.outside] if self.teacher else None

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        if not self.teacher:
            return None
        output, kind = step.output, step.task.kind
        allowed = output.targets > 0
        with torch.no_grad():
            taught = step.forward(weights=self.teacher, dropout=False).logits / self.temperature
        taught = taught.masked_fill(~(allowed & self.is_old), torch.finfo(taught.dtype).min)
        rows = kind.divergence(step.logits / self.temperature, taught) * allowed[:, self.outside]
        means, weights = output.example_means(kind, rows), step.batch.example_weights
        mean = means.mean() if weights is None else means @ weights
        return {"extendner": self.strength * self.temperature**2 * mean}


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(ExtendNER)
