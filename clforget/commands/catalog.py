"""All that a scenario or a command can name."""

from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, fields
from typing import Any

from clforget.plugin_system.registry import BUILT_IN, NameTable, Plugin, Registry
from clforget.scenario.bundled import bundled


def catalog(*, plugins: Iterable[Plugin] = ()) -> dict[str, dict[str, Any]]:
    """The strategies, scenarios, metrics, kinds and sources by name, each with its description and origin.

    Strategies and sources have their options too.
    """
    known = Registry(plugins)
    scenarios = {name: _headline(file.read_text(encoding="utf-8")) for name, file in bundled().items()}
    return {
        "strategies": _entries(known.strategies, _with_options),
        "scenarios": {name: {"description": headline, "origin": BUILT_IN} for name, headline in scenarios.items()},
        "metrics": _entries(known.metrics, lambda metric: {"description": metric.description}),
        "kinds": _entries(known.kinds, lambda kind: {"description": f"scored by {kind.default_metric}"}),
        "sources": _entries(known.sources, _with_options),
    }


def _entries(table: NameTable[Any], about: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    names = sorted(table, key=lambda name: (table.origins[name] != BUILT_IN, name))  # one's own last, to be found
    origins = {name: table.origins[name] + ", in place of the built-in" * (name in table.replaced) for name in names}
    return {name: {**about(table[name]), "origin": origins[name]} for name in names}


def _with_options(plugin: Any) -> dict[str, Any]:
    # Without a docstring, a dataclass is given its signature as one.
    written = "" if plugin.__doc__.startswith(f"{plugin.__name__}(") else plugin.__doc__
    return {"description": _headline(written), "options": {field.name: _option(field) for field in fields(plugin)}}


def _option(field: Field[Any]) -> dict[str, Any]:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    about = {"description": field.metadata.get("description", ""), "search": field.metadata.get("search")}
    return about | ({} if default is MISSING else {"default": default})


def _headline(text: str) -> str:
    return text.strip().partition("\n")[0].lstrip("# ")
