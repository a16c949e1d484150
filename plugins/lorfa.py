"""LoRFA, which the VeFA paper names and does not define. We read it as W₀ (I + B A), with B starting at 0."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from clforget import LayerWrapper, Run, Strategy, hookimpl, option


class MixedInputs(LayerWrapper):
    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__(layer)
        A, B = nn.Linear(self.inputs, rank, bias=False), nn.Linear(rank, self.inputs, bias=False)
        nn.init.zeros_(B.weight)
        self.mix = nn.Sequential(A, B).to(layer.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x + self.across_features(self.mix, x))

    def delta(self) -> Tensor | None:
        A, B = self.mix.parameters()
        return None if self.convolves else self.matrix.float() @ B @ A


class LoRFA(Strategy):
    """Train a low-rank mixing of frozen layers' input features."""

    name = "lorfa"
    checkpoint_version = 1
    replayable = True
    selects_weights = True

    rank: int = option(8, "rank of B A", at_least=1)
    targets: list[str] | str | None = option(None, 'layer names, or "all"; None is query and value')
    lr: float = option(1e-3, "learning rate of A and B", at_least=0, search=(1e-4, 1e-2))
    weight_decay: float = option(0.0, "on A and B", at_least=0)

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        run.backbone.requires_grad_(False)
        for path, layer in run.target_layers(self.targets).items():
            run.backbone.set_submodule(path, MixedInputs(layer, self.rank))
        run.set_rate(run.trainable(head=False).values(), lr=self.lr, weight_decay=self.weight_decay)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(LoRFA)
