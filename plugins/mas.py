"""Memory aware synapses (Aljundi et al., 2018).

After a task, Ω += the mean over its examples of |∂‖F(x)‖² / ∂θ|, where F gives the logits (Eq. 2). That needs no
labels. Later tasks' loss gains (λ/2) Σ Ω (θ − θ*)².
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import Run, Step, Strategy, Task, hookimpl, option


class MAS(Strategy):
    """Hold each weight near its earlier value, as firmly as earlier tasks' outputs depend on it."""

    name = "mas"
    checkpoint_version = 1
    protects = True
    acts_on = "shared"
    replayable = True
    shardable = True
    anchored = True

    strength: float = option(2.0, "λ", at_least=0, search=(0.01, 100))
    samples: int | None = option(200, "examples that Ω is computed from; None is all", at_least=1)

    @hookimpl
    def before_update(self, step: Step) -> None:
        step.add_penalty("mas", self.strength, self.state.get("anchor", {}), self.state.get("importance"))

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        self.state.pop("anchor", None)  # to free its memory
        examples = [task.train[index] for index in torch.randperm(len(task.train))[: self.samples].tolist()]
        importance = run.mean_gradient_power(examples, lambda output: output.map_logits(squared_norm), power=1)
        for name, earlier in self.state.get("importance", {}).items():
            importance[name] += earlier
        self.state["importance"] = importance
        self.state["anchor"] = {name: weight.detach().clone() for name, weight in run.trainable().items()}


def squared_norm(logits: Tensor, targets: Tensor) -> Tensor:
    offered = logits > torch.finfo(logits.dtype).min  # an example may have fewer choices than its neighbour
    return logits.where(offered, 0).square().sum(-1)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(MAS)
