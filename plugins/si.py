"""Synaptic intelligence (Zenke et al., 2017).

Over a task's updates, ω = −Σ g δθ is each weight's part in the fall of the loss (Eq. 3). After the task,
Ω += ω / (Δθ² + ξ), with Δθ the weight's whole move (Eq. 5). Later tasks' loss gains (λ/2) Σ Ω (θ − θ*)².

g is the task's gradient with other parts' terms, and with the penalties of parts written before it, so write `si`
first. A negative gain counts as 0, since it would push the weight away without end. The paper's ξ, 0.1 or 1e-3, is
for training from scratch. Avalanche adds its penalty's gradient to g, keeps negative gains, and caps Ω at 0.001.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import Run, Step, Strategy, hookimpl, option


class SI(Strategy):
    """Hold each weight near its earlier value, as firmly as it helped to lower earlier tasks' loss."""

    name = "si"
    checkpoint_version = 1
    protects = True
    acts_on = "shared"
    replayable = True
    anchored = True

    strength: float = option(1.0, "λ, which is twice the paper's c", at_least=0, search=(0.01, 100))
    xi: float = option(1e-6, "ξ, which bounds the importance of a weight that hardly moved", above=0)

    @hookimpl
    def before_task(self, run: Run) -> None:
        self.weights = {name: weight.detach() for name, weight in run.trainable().items()}
        self.start = {name: weight.clone() for name, weight in self.weights.items()}
        self.omega = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}

    @hookimpl
    def before_update(self, step: Step) -> None:
        self.before = {name: weight.clone() for name, weight in self.weights.items()}
        self.gradient = {name: w.grad.clone() for name, w in step.run.trainable().items() if w.grad is not None}
        importance = self.state.get("importance", {})
        step.add_penalty("si", self.strength, {name: self.start[name] for name in importance}, importance)

    @hookimpl
    def after_update(self) -> None:
        for name, omega in self.omega.items():
            omega.addcmul_(self.gradient.pop(name), self.before.pop(name).sub_(self.weights[name]))

    @hookimpl
    def after_task(self) -> None:
        importance: dict[str, Tensor] = self.state.setdefault("importance", {})
        for name, omega in self.omega.items():
            # A negative importance would push the weight away, without end.
            gained = omega.clamp_min(0) / ((self.weights[name] - self.start[name]).square() + self.xi)
            importance[name] = importance.get(name, 0) + gained


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(SI)
