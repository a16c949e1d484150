"""A head on fixed features."""

from collections.abc import Callable

from clforget import Run, Strategy, hookimpl


class Frozen(Strategy):
    """Train the heads alone."""

    name = "frozen"
    checkpoint_version = 1
    replayable = True
    selects_weights = True

    @hookimpl
    def adapt_model(self, run: Run) -> None:
        run.backbone.requires_grad_(False)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Frozen)
