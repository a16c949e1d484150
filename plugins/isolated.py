"""A LoRA of its own for each task, chosen by the task's id. Nothing is forgotten, and no single model is left.

Tasks that share a head are refused, and probes get the base model.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import Run, Strategy, Task, UserError, hookimpl

from .lora import LoRA


class Isolated(LoRA):
    """Keep one low-rank update for each task, and score each task with its own."""

    name = "isolated"
    checkpoint_version = 1
    protects = True
    resets_weights = True

    @hookimpl
    def check_task(self, run: Run, task: Task) -> None:
        if not task.has_task_id:
            raise UserError("it picks an adapter by the task's id, and with one head for all tasks there is none.")
        own_heads = [earlier.head for earlier in run.tasks if run.head(earlier) and earlier.head != "shared"]
        if task.head in own_heads:
            raise UserError(f"it picks an adapter by the task's id, and {task.name} has that of an earlier task.")

    @hookimpl
    def before_task(self, run: Run) -> None:
        untrained = self.untrained(run)
        with torch.no_grad():
            for name, weight in run.trainable(head=False).items():
                weight.copy_(untrained[name])

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        self.state[task.name] = {name: weight.detach().clone() for name, weight in run.trainable(head=False).items()}

    @hookimpl
    def eval_weights(self, run: Run, task: Task) -> dict[str, Tensor]:
        """A probe, or a task that is yet to come, gets the base model."""
        return self.state.get(task.name) or self.untrained(run)

    def untrained(self, run: Run) -> dict[str, Tensor]:
        initial = run.initial_weights()
        return {name: initial[name].to(run.device) for name in run.trainable(head=False)}


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Isolated)
