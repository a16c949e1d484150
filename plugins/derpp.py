"""Dark experience replay, DER++ (Buzzega et al., 2020).

A reservoir keeps examples with the logits z that they had as they trained. On two draws from it, the loss gains
α ‖z − logits‖² / outputs and β times the task's own loss   (Eq. 6).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clforget import Run, Step, Strategy, Task, UserError, hookimpl, option


class DERPlusPlus(Strategy):
    """Keep a few examples with their logits, and rehearse both those and the labels."""

    name = "derpp"
    checkpoint_version = 1
    protects = True
    keeps_examples = True

    size: int = option(500, "examples kept, over all tasks", at_least=1)
    per_batch: int = option(8, "kept examples in each of the two draws", at_least=1, search=[4, 8, 16])
    alpha: float = option(0.3, "α, on the stored logits", at_least=0, search=(0.03, 1))
    beta: float = option(0.5, "β, on the stored labels", at_least=0, search=(0.1, 3))

    @hookimpl
    def check_task(self, task: Task) -> None:
        if task.uses_pretrained_head or task.kind.labels_tokens:
            raise UserError(f"it stores one row of a new head's logits an example, and {task.kind.name} has others.")

    @hookimpl
    def before_task(self) -> None:
        self.state.update({"examples": [], "logits": [], "seen": 0} | self.state)
        self.drawn: list[list[Tensor]] = []

    @hookimpl
    def batch_examples(self, run: Run) -> None:
        kept = self.state["examples"]
        for_logits, for_labels = (torch.randperm(len(kept))[: self.per_batch].tolist() for _ in range(2))
        run.bring(self.name, [kept[place] for place in for_logits + for_labels])
        # An update's micro-batches are all made before the first is run, so their stored logits wait in line.
        self.drawn.append([self.state["logits"][place] for place in for_logits])

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        stored = self.drawn.pop(0)
        self.remember(step)
        if (batch := step.brought(self.name)) is None:
            return None
        output = step.forward(batch)
        # A shared head has grown since, and the outputs that it lacked are free.
        errors = [(now[: len(then)] - then).square().mean() for now, then in zip(output.logits, stored, strict=False)]
        return {"derpp": self.alpha * torch.stack(errors).mean() + self.beta * output.losses[len(stored) :].mean()}

    @hookimpl
    def after_update(self) -> None:
        self.drawn = []

    @torch.no_grad()
    def remember(self, step: Step) -> None:
        """Every example so far is equally likely to be in the reservoir (Vitter, 1985)."""
        state = self.state
        for example, representation in zip(step.examples, step.representation, strict=True):
            head: Any = step.run.head(example.task)
            state["seen"] += 1
            place = state["seen"] - 1 if state["seen"] <= self.size else int(torch.randint(state["seen"], ()))
            if place < self.size:
                state["examples"][place : place + 1] = [example]
                state["logits"][place : place + 1] = [head(representation[None])[0]]  # before any masking


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(DERPlusPlus)
