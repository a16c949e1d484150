"""LoRA (Hu et al., 2021), as PEFT implements it.

A frozen layer W₀ becomes W₀ + (α / rank) B A, with A of shape [rank, in] and B of shape [out, rank].
B starts at 0. One adapter is carried through the whole sequence.
"""

from collections.abc import Callable

from clforget import Run, Strategy, hookimpl, option

from ._peft import inject, targeting


class LoRA(Strategy):
    """Train a low-rank update of frozen layers."""

    name = "lora"
    checkpoint_version = 1
    replayable = True
    selects_weights = True

    rank: int = option(8, "rank of the update", at_least=1)
    alpha: float = option(8.0, "the update is scaled by alpha / rank", above=0)
    dropout: float = option(0.0, "on the adapter's input", at_least=0, at_most=1)
    targets: list[str] | str | None = option(None, 'layer names, or "all"; None is query and value')
    lr: float = option(1e-3, "learning rate of A and B", at_least=0, search=(1e-4, 1e-2))
    weight_decay: float = option(0.0, "on A and B", at_least=0)

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        layers = run.target_layers(self.targets)
        self.paths, self.targeting = list(layers), targeting(layers)
        # In a mixture of experts, PEFT widens a pattern to all layers and stacked experts of the same last names.
        others = f"(?!(?:{self.targeting['target_modules']})$).*"
        self.targeting |= {"target_modules": self.paths, "exclude_modules": others}
        self.add_adapter(run, "default")

    def add_adapter(self, run: Run, name: str) -> None:
        from peft import LoraConfig, LoraModel  # slow to import, and listing needs none of it

        config = LoraConfig(r=self.rank, lora_alpha=self.alpha, lora_dropout=self.dropout, **self.targeting)
        run.set_rate(inject(run, LoraModel, config, name), lr=self.lr, weight_decay=self.weight_decay)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(LoRA)
