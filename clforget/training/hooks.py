"""Calling one run's strategies: in the order written, each on its own random stream."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pluggy
import torch

from clforget.errors import UserError, within
from clforget.hookspecs import PROJECT, StrategyHooks
from clforget.strategy import Strategy
from clforget.tasks.task import Example
from clforget.utils.rng import RngStream

#: What these draw may depend on a batch's shape, so they have a stream apart from a strategy's other hooks.
STEP_HOOKS = ("adjust_logits", "loss_weights", "extra_loss", "after_backward", "before_update", "after_update")


class Hooks:
    def __init__(self, strategies: Sequence[Strategy]) -> None:
        self._strategies = list(strategies)
        self._streams: dict[Strategy, RngStream] = {}
        self._step_streams: dict[Strategy, RngStream] = {}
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
        self._streams = {s: RngStream(*seed_parts, "strategy", s.name, device=device) for s in self._strategies}
        self.reseed_steps(*seed_parts, device=device)

    def reseed_steps(self, *seed_parts: object, device: torch.device) -> None:
        self._step_streams = {s: RngStream(*seed_parts, "step", s.name, device=device) for s in self._strategies}

    def streams(self, *, in_step: bool) -> list[RngStream]:
        return list((self._step_streams if in_step else self._streams).values())

    def implemented(self, name: str) -> bool:
        return bool(self._callers[name])

    def call(self, name: str, **arguments: Any) -> list[Any]:
        return list(self.each(name, **arguments))

    def each(self, name: str, **arguments: Any) -> Iterator[Any]:
        """A strategy is called only once the result of the one before it has been taken."""
        for strategy, caller in self._callers[name]:
            with self._calling(strategy, name):
                results = [_checked(name, result, arguments.get("step")) for result in caller(**arguments)]
            yield from results

    def merged(self, name: str, **arguments: Any) -> dict[str, Any]:
        """All that the strategies return by name. Where two give one name, the later has it."""
        results: list[Mapping[str, Any]] = self.call(name, **arguments)
        return {key: value for result in results for key, value in result.items()}

    def chained(self, name: str, examples: Sequence[Example], **arguments: Any) -> Sequence[Example]:
        """Hand each strategy the examples that the one before it returned."""
        for strategy, caller in self._callers[name]:
            with self._calling(strategy, name):
                examples = next(iter(caller(examples=examples, **arguments)), examples)
        return examples

    @contextmanager
    def _calling(self, strategy: Strategy, hook: str) -> Iterator[None]:
        streams = self._step_streams if hook in STEP_HOOKS else self._streams
        try:
            with within(strategy.name), streams[strategy].active():
                yield
        except Exception as error:
            error.add_note(f"This was raised in {hook} of the strategy {strategy.name}.")
            raise


def _checked(hook: str, result: Any, step: Any) -> Any:
    if hook in ("adjust_logits", "loss_weights"):
        shape = step.logits.shape if hook == "adjust_logits" else step.output.is_answer.shape
        if not isinstance(result, torch.Tensor) or result.shape != shape:
            raise UserError(f"{hook} must return a tensor of the shape {list(shape)}, or None.")
    if hook in ("extra_loss", "eval_weights") and not isinstance(result, Mapping):
        raise UserError(f"{hook} returned a {type(result).__name__}. Return a dict of tensors by name, or None.")
    for name, term in result.items() if hook == "extra_loss" else ():
        if not isinstance(term, torch.Tensor) or term.ndim or name == "task":
            raise UserError(f"extra_loss: the term {name!r} must be a tensor of one number, not called 'task'.")
    return result
