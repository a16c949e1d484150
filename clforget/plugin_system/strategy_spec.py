"""A strategy text, such as `lora(rank=4)+ewc+train(epochs=3)`, resolved to classes and options."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from clforget.errors import UserError, unknown, within
from clforget.migrations import ADDED_OPTIONS, BUILT_IN_PACKAGE, DEFAULTS, FORMAT_1_CODE, LATEST_DEFAULTS
from clforget.plugin_system.plugin_checks import RESERVED_NAME, check_combination
from clforget.plugin_system.registry import NameTable
from clforget.strategy import Strategy
from clforget.tasks.config import TrainSettings
from clforget.tasks.task import SELF
from clforget.utils.call_syntax import parse_calls
from clforget.utils.code_hashing import behaviour_of
from clforget.utils.hashing import digest
from clforget.utils.option_validation import checked_options, complete_options


@dataclass(frozen=True)
class StrategySpec:
    text: str
    parts: list[tuple[type[Strategy], dict[str, Any]]]
    train: dict[str, Any]
    #: The text that the user wrote, if tuning made this one of it.
    tuned_from: str | None = None

    @classmethod
    def parse(
        cls, text: str, known: NameTable[type[Strategy]], references: Collection[str] = (), *, resumed: bool = False
    ) -> "StrategySpec":
        if not isinstance(text, str):
            raise UserError("a strategy is text, such as 'lora+mine(strength=1)'. Pass its class as plugins=[Mine].")
        parts, train = [], {}
        with within(f"strategy {text[:200]!r}"):
            calls = parse_calls(text)
            for name, options in calls:
                if sum(call.name == name for call in calls) > 1:
                    raise UserError(f"{name} is there twice. Write it once, with all its options.")
                if name == RESERVED_NAME:
                    train = checked_options(TrainSettings, options, "train setting")
                else:
                    parts.append((known[name], complete_options(known[name], options)))
            spec = cls(text, parts, train)
            check_combination(spec.instantiate())
            spec.check_references(references, resumed=resumed)
        return spec

    def check_references(self, present: Collection[str], *, resumed: bool) -> None:
        for strategy in self.instantiate():
            for name in () if resumed and strategy.reads_references_once else strategy.references:
                if name not in (*present, SELF):
                    raise UserError(f"{unknown('reference', name, present)} They are listed under references.")

    def with_defaults(self, options: Mapping[str, Mapping[str, Any]]) -> "StrategySpec":
        """`options`, by strategy, hold wherever the text is silent."""
        parts = [(part, complete_options(part, {**options.get(part.name, {}), **own})) for part, own in self.parts]
        return replace(self, parts=parts)

    def instantiate(self) -> list[Strategy]:
        return [strategy(**options) for strategy, options in self.parts]

    def references(self) -> list[str]:
        return [name for strategy in self.instantiate() for name in strategy.references]

    def options(self) -> dict[str, dict[str, Any]]:
        """Every option of every part, defaults included."""
        return {strategy.name: asdict(strategy) for strategy in self.instantiate()}  # type: ignore[call-overload]

    def fingerprint(self, defaults: int = LATEST_DEFAULTS) -> str:
        """Changes with the parts' order, options and code, but not with the way the text is spelt."""
        options = [
            (
                name,
                {key: value for key, value in own.items() if (key, value) not in ADDED_OPTIONS.get(name, {}).items()},
            )
            for name, own in self.options().items()
        ]
        return digest(options, [strategy_code(strategy, defaults) for strategy, _ in self.parts])


def strategy_code(strategy: type[Strategy], defaults: int) -> list[str]:
    """What stands for the code of the class and of each of its bases."""

    def code_of(base: Any) -> list[str]:
        # A user's edited copy of a built-in strategy has its version too, and must still go by its source.
        version = vars(base).get("checkpoint_version")
        if version is not None and base.__module__.startswith(BUILT_IN_PACKAGE):
            return (
                FORMAT_1_CODE[base.name] if version == 1 and base.name in FORMAT_1_CODE else [f"{base.name} {version}"]
            )
        if (files := vars(base)["_files"]) is None:
            return [behaviour_of(base)]  # in a notebook, a helper may have been defined again
        return [files.of_bytes if DEFAULTS[defaults].plugins_by_bytes else files.of_syntax]

    return [code for base in strategy.__mro__ if "_files" in vars(base) for code in code_of(base)]
