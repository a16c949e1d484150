"""Plain fine-tuning."""

from collections.abc import Callable

from clforget import Strategy, hookimpl


class Naive(Strategy):
    """Train all weights, and do nothing about forgetting."""

    name = "naive"
    checkpoint_version = 1
    replayable = True
    shardable = True


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Naive)
