"""How large each of coai's terms is in the gradient, as a multiple of the task's own, at the paper's γ of 0.3."""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

import clforget
from clforget import Step, hookimpl
from clforget.utils.process import tune_process
from clforget_plugins.coai import CoAi  # type: ignore[import-not-found]  # mypy knows it as plugins.coai

FOLDER = Path(__file__).parent
GAMMA = 0.3
SHARES: dict[str, list[float]] = {}


class Measured(CoAi):
    """Trains as coai does, and first takes each term's gradient apart."""

    name = "measured"
    replayable = False

    @hookimpl
    def after_backward(self, step: Step) -> None:
        theta = step.run.trainable(head=False)
        norm = step.total_norm([step.gradient[name] for name in theta])
        scale = (self.rise * step.loss.detach() / norm).clamp_max(1) / norm
        auxiliary = step.forward(weights={name: theta[name] + scale * step.gradient[name] for name in theta})
        for term, loss in {"L_WOR": auxiliary.loss, "L_CA": self.alignment_loss(step.output, auxiliary)}.items():
            gradient = torch.autograd.grad(loss, list(theta.values()), retain_graph=True, materialize_grads=True)
            SHARES.setdefault(term, []).append(GAMMA * (step.total_norm(gradient) / norm).item())
        super().after_backward(step)


def main() -> None:
    tune_process()
    overrides = {"probes": [], "train.updates": 8, "defaults.limit.test": 16}
    for kind in ("text", "images", "generation"):
        SHARES.clear()
        with TemporaryDirectory() as out:
            plugins: list[Any] = [FOLDER / "training_rows.py", Measured]
            scenario = FOLDER / f"coai-{kind}.yaml"
            clforget.run(scenario, strategies="measured", overrides=overrides, plugins=plugins, out=out, quiet=True)
        for term, shares in SHARES.items():
            print(f"{kind}, {term}: median {median(shares):.2f}, from {min(shares):.2f} to {max(shares):.2f}")


if __name__ == "__main__":
    main()
