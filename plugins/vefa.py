"""VeFA: vector-based feature adaptation.

A frozen layer W₀ becomes W₀ (I + diag k), with one entry of k for each input feature or channel. k starts at
0, so the model starts unchanged. The update W₀ diag k stays inside the column space of W₀.

That is IA3 on inputs, except that weight decay takes VeFA back to W₀. By default it adapts every linear layer, at a
learning rate of 2e-2 in a text encoder, 3e-2 in an encoder-decoder, and 1e-2 in any other model or with `targets` of
your own. CLIP, SigLIP and plain modules get the paper's targets, the query and the value, which `targets=None` gives
any model. `max_scale` is our addition.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clforget import LayerWrapper, Run, Strategy, hookimpl, option

#: The default targets and learning rate. docs/papers.md says how they were chosen.
#: A stored run records only "auto", so a change here needs a migration.
BY_MODEL = {
    "text-encoder": ("all-linear", 2e-2),
    "image": ("all-linear", 1e-2),
    "causal": ("all-linear", 1e-2),
    "encoder-decoder": ("all-linear", 3e-2),
}
PAPER_LR = 1e-2


class ScaledInputs(LayerWrapper):
    """A linear layer or a convolution whose inputs are multiplied by 1 + k."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        pixels = [1] * (layer.weight.ndim - 2)
        self.k = nn.Parameter(torch.zeros(self.inputs, *pixels, device=layer.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer((x * (1 + self.k)).to(x.dtype))

    def delta(self) -> Tensor | None:
        return None if self.convolves else self.matrix * self.k


class ScaledParts(LayerWrapper):
    """A fused projection, in which each part, given by its outputs, has a k of its own."""

    def __init__(self, layer: Any, parts: list[Tensor]) -> None:
        super().__init__(layer)
        self.parts = nn.Buffer(torch.stack(parts).to(layer.weight.device), persistent=False)
        self.k = nn.Parameter(torch.zeros(len(parts), self.inputs, device=layer.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer(x)
        for outputs, k in zip(self.parts, self.k, strict=True):
            y = y.index_add(-1, outputs, (x * k).to(x.dtype) @ self.matrix[outputs].T)
        return y

    def delta(self) -> Tensor:
        scales = self.k.new_zeros(self.outputs, self.inputs)
        scales[self.parts] = self.k[:, None]
        return self.matrix * scales


class VeFA(Strategy):
    """Train one scale for each input feature of frozen layers."""

    name = "vefa"
    checkpoint_version = 1
    replayable = True
    selects_weights = True

    targets: list[str] | str | None = option("auto", 'layer names, or "all"; None is query and value')
    lr: float | None = option(None, "learning rate of k; None goes by the targets", at_least=0, search=(3e-3, 1e-1))
    weight_decay: float = option(0.0, "pulls k to 0, and so the layer back to W₀", at_least=0)
    max_scale: float | None = option(None, "bound on ‖k‖∞, and so on each layer's damage", at_least=0)

    @property
    def needs_loop(self) -> bool:
        return self.max_scale is not None

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        run.backbone.requires_grad_(False)
        targets, lr = self.targets, PAPER_LR
        if targets == "auto":
            targets, lr = BY_MODEL.get(run.model_kind, (None, PAPER_LR))
        self.scales = {}
        for path, layer in run.target_layers(targets).items():
            # By default a fused layer gets one k, which is faster and can be exported as IA3.
            fused = {} if self.targets == "auto" else run.fused_outputs(path)
            parts = [outputs for part, outputs in fused.items() if targets or part != "key"]
            scaled = ScaledParts(layer, parts) if fused else ScaledInputs(layer)
            run.backbone.set_submodule(path, scaled)
            self.scales[path] = scaled.k
        run.set_rate(self.scales.values(), lr=lr if self.lr is None else self.lr, weight_decay=self.weight_decay)

    @hookimpl
    def after_update(self) -> None:
        if self.max_scale is not None:
            with torch.no_grad():
                for k in self.scales.values():
                    k.clamp_(-self.max_scale, self.max_scale)

    @hookimpl
    def diagnose(self) -> dict[str, dict[str, float]]:
        return {"k_max": {path: k.abs().max().item() for path, k in self.scales.items()}}  # ‖k‖∞


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(VeFA)
