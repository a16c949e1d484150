"""R3F (Aghajanyan et al., 2021).

With noise z on the embeddings, the loss gains λ [KL(f(x) ‖ f(x + z)) + KL(f(x + z) ‖ f(x))]   (Eq. 4).
The two passes draw their own dropout, as in the authors' code.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from clforget import Step, Strategy, hookimpl, option


class R3F(Strategy):
    """Keep the answers the same under small noise on the embeddings."""

    name = "r3f"
    checkpoint_version = 1
    replayable = True

    strength: float = option(1.0, "λ", at_least=0, search=(0.1, 10))
    sigma: float = option(1e-5, "σ, the size of the noise", at_least=0)
    noise: Literal["uniform", "normal"] = option("uniform", "U(−σ, σ) or N(0, σ²)")

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor]:
        z = torch.empty_like(step.embeddings)
        z = z.uniform_(-1, 1) if self.noise == "uniform" else z.normal_()
        clean, noisy = step.output, step.forward(embedding_delta=self.sigma * z)
        symmetric = noisy.divergence_from(clean, detach=False) + clean.divergence_from(noisy, detach=False)
        return {"r3f": self.strength * symmetric.mean()}


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(R3F)
