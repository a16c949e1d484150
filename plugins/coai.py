"""CoAi: keep a model consistent with an auxiliary one, whose weights are moved to do worse on the task.

With θ the backbone's trainable weights and g the gradient of the task loss L_ce:

    r     = ε g / ‖g‖₂, held constant; the auxiliary model is θ + r      (Eq. 8)
    L_WOR = L_ce(θ + r) + β ‖θ + r − θ_pre‖²                              (Eq. 7)
    L_CA  = contrast of the two models' representations, z^S and z^A     (Eq. 13)
    L     = L_ce + γ₁ L_WOR + γ₂ L_CA                                     (Eq. 14)

docs/strategies.md gives the departures from the paper, and their reasons.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from clforget import Output, Run, Step, Strategy, hookimpl, option


class CoAi(Strategy):
    """Align the model with a perturbed copy of itself that stays near the pre-trained weights."""

    name = "coai"
    checkpoint_version = 1
    acts_on = "backbone"
    replayable = True

    epsilon: float = option(0.1, "ε, the length of the perturbation; 0 is the control", at_least=0, search=(0.01, 1))
    gamma1: float = option(0.3, "γ₁, the weight of L_WOR", at_least=0)
    gamma2: float = option(0.3, "γ₂, the weight of L_CA", at_least=0, search=(0.03, 1))
    beta: float = option(1e-2, "β, the pull towards the anchor", at_least=0, search=(1e-4, 1))
    tau: float = option(0.1, "τ, the temperature of the contrast", above=0)
    direction: Literal["ascent", "descent"] = option("ascent", "whether r goes up the loss or down it")
    anchor: Literal["pretrained", "previous"] = option("pretrained", "θ_pre: as it came, or the last task's end")
    alignment: Literal["bounded", "paper", "kl"] = option("bounded", "L_CA: ours, Eq. 13, or Eq. 9")
    projector: bool = option(False, "pass z^A through a trained linear layer")

    @property
    def anchored(self) -> bool:  # type: ignore[override]
        return self.anchor == "previous"

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        size = run.representation_size
        self.project = nn.Linear(size, size) if self.projector else nn.Identity()
        run.add_module("coai_projector", self.project)

    @hookimpl
    def before_task(self) -> None:
        self.theta_pre: list[Tensor] = []  # found at the first step, when every part has added its weights

    @hookimpl
    def after_backward(self, step: Step) -> None:
        theta = step.run.trainable(head=False)
        if not theta:
            return
        if not self.theta_pre:
            anchor = theta if self.anchor == "previous" else step.run.initial_weights()
            self.theta_pre = [anchor[name].detach().to(step.run.device, copy=anchor is theta) for name in theta]
        g = [step.gradient[name] for name in theta]
        epsilon = self.epsilon if self.direction == "ascent" else -self.epsilon
        scale = epsilon / step.total_norm(g).clamp_min(1e-12)
        perturbed = torch._foreach_addcmul(list(theta.values()), g, [scale] * len(g))  # θ + r
        auxiliary = step.forward(weights=dict(zip(theta, perturbed, strict=True)))

        task_loss, alignment = auxiliary.loss, self.alignment_loss(step.output, auxiliary)
        step.backward(self.gamma1 * task_loss + self.gamma2 * alignment)

        drift = [weight.detach() for weight in perturbed]
        torch._foreach_sub_(drift, self.theta_pre)
        step.add_gradient(dict(zip(theta, drift, strict=True)), 2 * self.gamma1 * self.beta)
        distance = step.total_norm(drift)
        step.log("wor", self.gamma1 * (task_loss + self.beta * distance.square()))
        step.log("ca", self.gamma2 * alignment)

    def alignment_loss(self, specific: Output, auxiliary: Output) -> Tensor:
        if self.alignment == "kl":
            return auxiliary.divergence_from(specific).mean()
        z_s = normalize(specific.representation.detach())
        z_a = normalize(self.project(auxiliary.representation))
        classes = specific.batch.classes
        same_label = classes[:, None] == classes[None, :]
        itself = torch.eye(len(classes), dtype=torch.bool, device=classes.device)

        # Row i holds log s(z^A_i, ·) for every z^S, then for every z^A.
        similarity = z_a @ torch.cat([z_s, z_a]).T / self.tau
        own = torch.cat([itself, torch.zeros_like(itself)], dim=1)
        pos = torch.cat([torch.zeros_like(itself), same_label & ~itself], dim=1)
        neg = torch.cat([~same_label, ~same_label], dim=1)

        def log_sum(terms: Tensor) -> Tensor:
            return similarity.masked_fill(~terms, -torch.inf).logsumexp(dim=1)

        # Eq. 13 has no pos below the line. Once pos outweighs neg, that pushes z^S and z^A apart.
        denominator = own | neg if self.alignment == "paper" else own | pos | neg
        return (log_sum(denominator) - log_sum(own | pos)).mean()


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(CoAi)
