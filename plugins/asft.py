"""Anchored supervised fine-tuning (Zhu et al., 2025).

A target token's loss is sg(p(y)) ℓ + λ KL(p₀ ‖ p), where p₀ is the base model and sg stops the gradient. Without the
weight it is a plain KL anchor, and without the KL it is DFT (Wu et al., 2025).

A task with a new head gets no KL.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import Run, Step, Strategy, Task, UserError, hookimpl, option

from ._token_weights import check_has_one_answer


class ASFT(Strategy):
    """Learn most from the tokens that the model finds likely, and stay near the base model on the task's own."""

    name = "asft"
    checkpoint_version = 1
    replayable = True
    anchored = True

    strength: float = option(0.05, "λ; 0 is DFT", at_least=0, search=(0.01, 1))
    weighted: bool = option(True, "weigh each token by its probability; False is a plain KL anchor")

    @hookimpl
    def check_task(self, task: Task) -> None:
        check_has_one_answer(task)
        if not self.weighted and not task.uses_pretrained_head:
            raise UserError("the base model has no answers from a new head, so the KL alone would do nothing.")

    @hookimpl
    def before_task(self, run: Run, task: Task) -> None:
        anchored = run.snapshot() if self.strength and task.uses_pretrained_head else ()
        self.base = {name: run.initial_weights()[name].to(run.device) for name in anchored}

    @hookimpl
    @torch.no_grad()
    def loss_weights(self, step: Step) -> Tensor | None:
        return step.output.map_logits(step.task.kind.log_likelihood).exp() if self.weighted else None

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        if not self.base:
            return None
        with torch.no_grad():
            base = step.forward(weights=self.base, dropout=False)
        divergences, weights = step.output.divergence_from(base) * step.output.from_own_head, step.batch.example_weights
        return {"asft": self.strength * (divergences.mean() if weights is None else divergences @ weights)}


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(ASFT)
