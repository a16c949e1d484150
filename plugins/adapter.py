"""Bottleneck adapters (Houlsby et al., 2019).

The output h of each attention and each feed-forward part becomes h + U GELU(D h), before the residual is added.
U starts at 0. The layer norms stay frozen, where the paper trains them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from clforget import LayerWrapper, Run, Strategy, hookimpl, option

#: What architectures call the last layer of an attention part, and of a feed-forward part.
LAST_LAYERS = (
    *(".output.dense", ".c_proj"),
    *(".out_lin", ".out_proj", ".o_proj", ".o", ".attention.dense"),
    *(".lin2", ".fc2", ".down_proj", ".wo", ".dense_4h_to_h", ".linear2"),
)


class Bottlenecked(LayerWrapper):
    def __init__(self, layer: Any, size: int) -> None:
        super().__init__(layer)
        down, up = nn.Linear(self.outputs, size), nn.Linear(size, self.outputs)
        nn.init.zeros_(up.weight)
        nn.init.zeros_(up.bias)
        self.bottleneck = nn.Sequential(down, nn.GELU(), up).to(layer.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        h = self.layer(x)
        return h + self.across_features(self.bottleneck, h)


class Adapter(Strategy):
    """Train a small network after each attention and feed-forward part of a frozen model."""

    name = "adapter"
    checkpoint_version = 1
    replayable = True
    selects_weights = True
    mergeable = False

    size: int = option(16, "width of the bottleneck", at_least=1)
    targets: list[str] | str | None = option(None, 'layer names, or "all"; None is the end of each part')
    lr: float = option(1e-3, "learning rate of the bottlenecks", at_least=0, search=(1e-4, 1e-2))
    weight_decay: float = option(0.0, "on the bottlenecks", at_least=0)

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        layers = run.target_layers(self.targets or "all")
        last = {} if self.targets else {path: layer for path, layer in layers.items() if path.endswith(LAST_LAYERS)}
        run.backbone.requires_grad_(False)
        for path, layer in (last or layers).items():
            run.backbone.set_submodule(path, Bottlenecked(layer, self.size))
        run.set_rate(run.trainable(head=False).values(), lr=self.lr, weight_decay=self.weight_decay)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Adapter)
