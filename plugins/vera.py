"""VeRA (Kopiczko et al., 2024), as PEFT implements it.

A frozen layer W₀ becomes W₀ + diag(b) B diag(d) A. A and B are random, frozen and shared by all layers, and only the
vectors b and d train. b starts at 0.
"""

from collections.abc import Callable

import torch
from torch.nn.modules.conv import _ConvNd

from clforget import Run, Strategy, UserError, hookimpl, option

from ._peft import inject, targeting


class VeRA(Strategy):
    """Train two vectors for each frozen layer, which scale a random low-rank update."""

    name = "vera"
    checkpoint_version = 1
    replayable = True
    selects_weights = True

    rank: int = option(256, "rank of the random update", at_least=1)
    d_initial: float = option(0.1, "the value at which d starts")
    targets: list[str] | str | None = option(None, 'layer names, or "all"; None is query and value')
    lr: float = option(1e-2, "learning rate of b and d", at_least=0, search=(1e-3, 1e-1))
    weight_decay: float = option(0.0, "on b and d", at_least=0)

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        from peft import VeraConfig, VeraModel

        layers = {
            path: layer for path, layer in run.target_layers(self.targets).items() if not isinstance(layer, _ConvNd)
        }
        if not layers:
            raise UserError("it adapts linear layers, and its targets are all convolutions.")
        key = int(torch.randint(2**31, ()))
        config = VeraConfig(r=self.rank, d_initial=self.d_initial, projection_prng_key=key, **targeting(layers))
        config.save_projection = False  # it follows from the key, and Trainer cannot save a tensor that layers share
        run.set_rate(inject(run, VeraModel, config), lr=self.lr, weight_decay=self.weight_decay)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(VeRA)
