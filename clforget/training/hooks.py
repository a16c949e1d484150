"""Calling one run's strategies: in the order written, each on its own random stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import pluggy
import torch

from clforget.hookspecs import PROJECT, StrategyHooks
from clforget.seeding import Stream
from clforget.strategy import Strategy
from clforget.tasks.task import Example


class Hooks:
    def __init__(self, strategies: Sequence[Strategy]) -> None:
        self.strategies = list(strategies)
        self._streams: dict[Strategy, Stream] = {}
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(StrategyHooks)
        for strategy in strategies:
            manager.register(strategy)
        manager.check_pending()
        # One caller a strategy: pluggy would call them in reverse, with no way to switch streams in between.
        self._callers = {
            name: [
                (strategy, manager.subset_hook_caller(name, [s for s in strategies if s is not strategy]))
                for strategy in strategies
                if any(impl.plugin is strategy for impl in hook.get_hookimpls())
            ]
            for name, hook in vars(manager.hook).items()
        }

    def reseed(self, *seed_parts: object, device: torch.device) -> None:
        self._streams = {s: Stream(*seed_parts, "strategy", s.name, device=device) for s in self.strategies}

    def implemented(self, name: str) -> bool:
        return bool(self._callers[name])

    def call(self, name: str, **arguments: Any) -> list[Any]:
        results = []
        for strategy, caller in self._callers[name]:
            with self._streams[strategy].active():
                results += caller(**arguments)
        return results

    def merged(self, name: str, **arguments: Any) -> dict[str, Any]:
        """All that the strategies return by name. Where two give one name, the later has it."""
        results: list[Mapping[str, Any]] = self.call(name, **arguments)
        return {key: value for result in results for key, value in result.items()}

    def chained(self, name: str, examples: Sequence[Example], **arguments: Any) -> Sequence[Example]:
        """Hand each strategy the examples that the one before it returned."""
        for strategy, caller in self._callers[name]:
            with self._streams[strategy].active():
                examples = next(iter(caller(examples=examples, **arguments)), examples)
        return examples
