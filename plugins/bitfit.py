"""BitFit (Ben Zaken et al., 2022): of the backbone, only the biases train."""

from collections.abc import Callable

from clforget import Run, Strategy, UserError, hookimpl, option


class BitFit(Strategy):
    """Train the biases alone."""

    name = "bitfit"
    checkpoint_version = 1
    replayable = True
    selects_weights = True
    acts_on = "backbone"

    lr: float = option(1e-3, "learning rate of the biases", at_least=0, search=(1e-4, 1e-2))

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        biases = [weight for name, weight in run.backbone.named_parameters() if name.endswith("bias")]
        if not biases:
            raise UserError("this model has no biases. Choose another adapter, such as vefa.")
        run.backbone.requires_grad_(False)
        for bias in biases:
            bias.requires_grad_(True)
        run.set_rate(biases, lr=self.lr)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(BitFit)
