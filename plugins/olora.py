"""O-LoRA (Wang et al., 2023): a new LoRA for each task, with the earlier ones frozen and active.

The loss gains λ₁ Σ |A_old A_newᵀ|, summed over entries, layers and earlier tasks. That is the authors' code; their
paper squares the entries. PEFT's "olora" is another method, an initialisation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clforget import Run, Strategy, hookimpl, option

from .lora import LoRA


class OLoRA(LoRA):
    """Give each task a new low-rank update, whose inputs are orthogonal to the earlier ones'."""

    name = "olora"
    checkpoint_version = 1
    resets_weights = True

    alpha: float = option(32.0, "each update is scaled by alpha / rank", above=0)
    strength: float = option(0.5, "λ₁", at_least=0, search=(0.01, 5))

    @hookimpl
    def before_task(self, run: Run) -> None:
        if len(run.tasks) > 1:
            self.add_adapter(run, f"task{len(run.tasks)}")
        self.overlapping: list[tuple[Tensor, Tensor]] = []
        for path in self.paths:
            layer: Any = run.backbone.get_submodule(path)
            *earlier, latest = layer.lora_A
            layer.set_adapter([*earlier, latest])
            for name in earlier:
                layer.lora_A[name].requires_grad_(False)
                layer.lora_B[name].requires_grad_(False)
            if earlier:
                old = torch.cat([layer.lora_A[name].weight.flatten(1) for name in earlier])
                self.overlapping.append((old, layer.lora_A[latest].weight))

    @hookimpl
    def extra_loss(self) -> dict[str, Tensor] | None:
        overlaps = [(old @ new.flatten(1).T).abs().sum() for old, new in self.overlapping]
        return {"olora": self.strength * torch.stack(overlaps).sum()} if overlaps else None


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(OLoRA)
