"""FreeLB (Zhu et al., 2020): train on the mean loss over K steps of an ascent on the embeddings.

δ starts at 0, and after each pass δ ← Π(δ + α g / ‖g‖), where g = ∂L/∂δ and Π keeps ‖δ‖ ≤ ε   (Algorithm 1).
Norms are each example's own. The weights' gradients of the K passes are averaged.

Each pass draws its own dropout, and the loop's pass comes on top of the K.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import Step, Strategy, hookimpl, option


class FreeLB(Strategy):
    """Train on embeddings that are moved, step by step, to raise the loss."""

    name = "freelb"
    checkpoint_version = 1
    replayable = True

    steps: int = option(3, "K, the number of passes", at_least=1)
    alpha: float = option(0.1, "α, the length of a step", at_least=0)
    epsilon: float = option(0.3, "ε, the largest norm of an example's δ", above=0, search=(0.03, 1))

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor]:
        delta, losses = torch.zeros_like(step.embeddings), []
        for _ in range(self.steps):
            loss = step.forward(embedding_delta=delta.requires_grad_()).loss / self.steps
            step.backward(loss)
            losses.append(loss.detach())
            g = delta.grad
            assert g is not None
            delta = delta.detach() + self.alpha * g / step.example_norms(g).clamp_min(1e-20)
            delta = delta * (self.epsilon / step.example_norms(delta)).clamp_max(1)
        # These passes have given their gradient, and take the place of the loop's own.
        return {"freelb": torch.stack(losses).sum() - step.loss}


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(FreeLB)
