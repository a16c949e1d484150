"""CoAi: keep a model consistent with an auxiliary one, whose weights are moved to do worse on the task.

With θ the backbone's trainable weights and g the gradient of the task loss L_ce:

    r     = ε g / ‖g‖₂, held constant; the auxiliary model is θ + r      (Eq. 8)
    L_WOR = L_ce(θ + r) + β ‖θ + r − θ_pre‖², with θ kept near θ_pre      (Eq. 7)
    L_CA  = contrast of the two models' representations, z^S and z^A     (Eq. 13)
    L     = L_ce + γ₁ L_WOR + γ₂ L_CA                                     (Eq. 14)

‖g‖ differs a hundredfold between models, and between one model's tensors. So distances are set by what they do to
the loss. For batches of n examples, and each tensor t of T, with means over the task so far:

    ε = rise · L_ce / ‖g‖₂,      ‖θ_t − θ_pre,t‖₂ ≤ radius · mean(L_ce) / (T · mean(√n ‖g_t‖₂))

The bound is what prevents forgetting, and `coai(gamma1=0, gamma2=0)` applies it alone, without the second pass. A
larger `radius` learns a large task better and forgets more. An adapter may never reach the default, so lower it there.
docs/papers.md gives the departures from the paper, and their reasons.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from clforget import Output, Run, Step, Strategy, hookimpl, option

#: Where the loss is flat, no distance would raise it by `rise`.
LARGEST_EPSILON = 1.0


class CoAi(Strategy):
    """Align the model with a perturbed copy of itself that stays near the pre-trained weights."""

    name = "coai"
    checkpoint_version = 1
    acts_on = "backbone"
    replayable = True

    radius: float | None = option(100.0, "how far θ may move from θ_pre; None lifts it", above=0, search=(20, 1000))
    rise: float = option(0.05, "the share by which r raises the task loss", at_least=0, search=(0.01, 0.5))
    epsilon: float | None = option(None, "a fixed ε, in place of rise; 0 is the control", at_least=0)
    beta: float = option(0.0, "β, a penalty on the distance from θ_pre", at_least=0)
    gamma1: float = option(0.3, "γ₁, the weight of L_WOR", at_least=0)
    gamma2: float = option(0.05, "γ₂, the weight of L_CA", at_least=0, search=(0.01, 0.5))
    tau: float = option(0.1, "τ, the temperature of the contrast", above=0)
    direction: Literal["ascent", "descent"] = option("ascent", "whether r goes up the loss or down it")
    anchor: Literal["pretrained", "previous"] = option("previous", "θ_pre: the base model, or the task's start")
    alignment: Literal["bounded", "paper", "kl"] = option("bounded", "L_CA: ours, Eq. 13, or Eq. 9")
    projector: bool = option(False, "pass z^A through a trained linear layer")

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
            self.loss_sum, self.norm_sums = step.loss.new_zeros(()), step.loss.new_zeros(len(theta))
        g, loss = [step.gradient[name] for name in theta], step.loss.detach().abs()
        if self.radius is not None:
            self.loss_sum += loss
            self.norm_sums += len(step.batch) ** 0.5 * torch.stack(torch._foreach_norm(g))
        if not (self.gamma1 or self.gamma2):
            return

        norm = step.total_norm(g).clamp_min(1e-12)
        epsilon = (self.rise * loss / norm).clamp_max(LARGEST_EPSILON) if self.epsilon is None else self.epsilon
        scale = (epsilon if self.direction == "ascent" else -epsilon) / norm
        perturbed = torch._foreach_addcmul(list(theta.values()), g, [scale] * len(g))  # θ + r
        auxiliary = step.forward(weights=dict(zip(theta, perturbed, strict=True)))
        regret, alignment = auxiliary.loss, self.alignment_loss(step.output, auxiliary)
        step.backward(self.gamma1 * regret + self.gamma2 * alignment)

        if self.beta:
            drift = [weight.detach() for weight in perturbed]
            torch._foreach_sub_(drift, self.theta_pre)
            step.add_gradient(dict(zip(theta, drift, strict=True)), 2 * self.gamma1 * self.beta)
            regret = regret + self.beta * step.total_norm(drift).square()
        step.log("wor", self.gamma1 * regret)
        step.log("ca", self.gamma2 * alignment)

    @hookimpl
    def after_update(self, step: Step) -> None:
        """Project each tensor back to within its bound. Under Adam, a penalty this tight makes the weights swing."""
        if self.radius is not None and self.theta_pre:
            theta = [weight.detach() for weight in step.run.trainable(head=False).values()]
            drift = torch._foreach_sub(theta, self.theta_pre)
            bounds = self.radius * self.loss_sum / (len(theta) * self.norm_sums)
            excess = (1 - bounds / torch.stack(torch._foreach_norm(drift))).nan_to_num(0).clamp_min(0)
            torch._foreach_addcmul_(theta, drift, excess.unbind(), value=-1)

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
