"""Which options of a strategy are searched, and between what values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from clforget.errors import UserError, within
from clforget.plugin_system.plugin_checks import RESERVED_NAME as TRAIN
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.tasks.config import TrainSettings
from clforget.utils.call_syntax import parse_calls
from clforget.utils.option_validation import checked_options

#: As multiples of the scenario's rate. They reach further down, since a lower rate is the simplest remedy.
RATE_FACTORS = (1 / 30, 10)

#: Between (low, high), or among a [list].
Span = tuple[float, float] | list[Any]


class Space:
    """Options go by `part.option`. Those that the strategy's text gives a value stay as written."""

    def __init__(self, spec: StrategySpec, settings: TrainSettings, asked: Mapping[str, Span]) -> None:
        self._calls = dict(parse_calls(spec.text))
        parts: dict[str, Any] = {part.name: part for part in spec.instantiate()}
        spans = {f"{name}.{f.name}": f.metadata.get("search") for name, part in parts.items() for f in fields(part)}
        # A rate is always searched: the adapter's, the model's own, or else the heads'.
        if not any(part.selects_weights for part in parts.values()):
            spans[f"{TRAIN}.lr"] = _around(settings.lr)
        elif not any(spans.values()):
            spans[f"{TRAIN}.head_lr"] = _around(settings.head_lr)
        parts[TRAIN] = settings
        self.distributions: dict[str, BaseDistribution] = {}
        #: The point of the space that is nearest to the strategy as written.
        self.defaults: dict[str, Any] = {}
        for key, span in {**spans, **asked}.items():
            part, _, name = key.partition(".")
            if span and part in parts and name not in self._calls.get(part, {}):
                with within(f"the search of {key}"):
                    values = [checked_options(type(parts[part]), {name: value})[name] for value in span]
                    self.distributions[key], self.defaults[key] = _distribution(
                        values, getattr(parts[part], name), is_range=isinstance(span, tuple)
                    )

    def text(self, values: Mapping[str, Any]) -> str:
        """The strategy with `values` written in. Those from a range keep two digits, so that they are easy to paste."""
        calls = {name: dict(options) for name, options in self._calls.items()}
        for key, value in values.items():
            part, _, name = key.partition(".")
            if isinstance(span := self.distributions[key], FloatDistribution):
                value = min(max(_two_digits(value), span.low), span.high)
            calls.setdefault(part, {})[name] = value
        written = {part: ", ".join(f"{name}={value!r}" for name, value in own.items()) for part, own in calls.items()}
        return "+".join(f"{part}({options})" if options else part for part, options in written.items())


def check_asked(asked: Mapping[str, Span], specs: Sequence[StrategySpec]) -> None:
    parts = {TRAIN: TrainSettings} | {part.name: part for spec in specs for part, _ in spec.parts}
    for key, span in asked.items():
        part, _, name = key.partition(".")
        with within(f"the search of {key}"):
            if part not in parts or not name:
                raise UserError(f"write PART.OPTION, such as train.lr, where PART is one of: {', '.join(parts)}.")
            if not isinstance(span, tuple | list) or not span:
                raise UserError("give (low, high), or a list of values.")
            for value in span:
                checked_options(parts[part], {name: value})


def _distribution(values: list[Any], default: Any, *, is_range: bool) -> tuple[BaseDistribution, Any]:
    if not is_range:
        if not all(value is None or isinstance(value, str | int | float) for value in values):
            raise UserError("its values must be numbers, text, True, False or None.")
        return CategoricalDistribution(values), default if default in values else values[0]
    if len(values) != 2 or not all(isinstance(end, int | float) for end in values) or values[0] >= values[1]:
        raise UserError("a range is two numbers, the lower first.")
    low, high = values
    kind: Any = IntDistribution if isinstance(low, int) else FloatDistribution
    if default is None:  # the strategy works its own value out
        default = type(low)(math.sqrt(low * high) if low > 0 else (low + high) / 2)
    return kind(low, high, log=0 < low <= high / 10), min(max(default, low), high)


def _around(rate: float) -> Span | None:
    return (_two_digits(rate * RATE_FACTORS[0]), _two_digits(rate * RATE_FACTORS[1])) if rate else None


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
