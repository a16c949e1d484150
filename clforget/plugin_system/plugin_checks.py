"""What a plugin's parts must be like, and which strategies can be joined."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, get_type_hints

from clforget.data.source import Source
from clforget.errors import UserError, unknown
from clforget.hookspecs import PROJECT, STRATEGY_HOOKS
from clforget.kinds.base import TaskKind
from clforget.strategy import Strategy
from clforget.tasks.metrics.scores import Metric

#: In a strategy's text, this part holds the training settings.
RESERVED_NAME = "train"


def check_name(name: Any, *, hyphens: bool = False) -> None:
    pattern = "[a-z][a-z0-9_-]*" if hyphens else "[a-z][a-z0-9_]*"
    if not isinstance(name, str) or not re.fullmatch(pattern, name) or keyword.iskeyword(name):
        raise UserError(f"it needs a lower-case name like 'my_idea' that is no Python keyword, not {name!r}.")
    if name == RESERVED_NAME:
        raise UserError(f"the name {name!r} is taken by the training settings. Give it another.")


def _check_options(owner: Any) -> None:
    try:
        get_type_hints(owner)
    except NameError as error:
        raise UserError(f"the type of an option cannot be found: {error}.") from None
    for field in fields(owner):
        if field.name in vars(owner) and field.name not in inspect.get_annotations(owner):
            raise UserError(f"its value for {field.name} would be ignored. Give it a type: {field.name}: TYPE = VALUE.")


def check_strategy(strategy: type[Strategy]) -> None:
    check_name(getattr(strategy, "name", None))
    _check_options(strategy)
    check_hooks(strategy, STRATEGY_HOOKS)


def check_source(source: type[Source]) -> None:
    check_name(getattr(source, "name", None))
    _check_options(source)
    if inspect.isabstract(source):
        raise UserError("it needs a method read(self, folder).")


def check_metric(metric: Metric) -> None:
    check_name(metric.name)


def check_kind(kind: TaskKind) -> None:
    check_name(kind.name, hyphens=True)
    for needed in ("default_metric", "forms"):
        if not hasattr(kind, needed):
            raise UserError(f"it needs the class attribute {needed}.")
    for name, _ in inspect.getmembers(type(kind), lambda member: isinstance(member, Field)):
        raise UserError(f"its option {name} would be ignored. Put @dataclass(frozen=True) on its class.")
    if kind.modality not in ("text", "image"):
        raise unknown("modality", kind.modality, ["text", "image"])


def check_hooks(owner: Any, hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Refuse the errors that pluggy passes over in silence, each of which would train as if nothing were there."""
    for name, function in inspect.getmembers(owner, inspect.isfunction):
        marked = hasattr(function, f"{PROJECT}_impl")
        if marked and name not in hooks:
            raise unknown("hook", name, hooks)
        if name not in hooks:
            continue
        if not marked:
            raise UserError(f"{name} would never be called. Mark it with @hookimpl.")
        offered = list(inspect.signature(hooks[name]).parameters)[1:]
        for argument in list(inspect.signature(function).parameters.values())[inspect.isclass(owner) :]:
            if argument.name not in offered:
                raise unknown(f"argument of {name}", argument.name, offered)
            if argument.default is not argument.empty:
                raise UserError(f"{name} would never receive {argument.name}. Remove its default.")


def check_combination(strategies: Sequence[Strategy]) -> None:
    for rivals, matter in (
        ([s.name for s in strategies if s.selects_weights], "which weights train"),
        ([s.name for s in strategies if hasattr(s, "eval_weights")], "which weights are scored"),
        ([s.name for s in strategies if s.resets_weights], "how the weights are set back between tasks"),
    ):
        if len(rivals) > 1:
            raise UserError(f"{rivals[0]} and {rivals[1]} both decide {matter}. Keep one.")
    for anchored in (strategy for strategy in strategies if strategy.anchored):
        for other in strategies:
            if other.resets_weights and other is not anchored:
                raise UserError(
                    f"{anchored.name} relies on the weights' earlier values, but "
                    f"{other.name} resets them at every task. Keep one."
                )
