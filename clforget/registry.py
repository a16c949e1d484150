"""Finding strategies: installed plugins, plugin files, and classes handed over from Python."""

import importlib.util
import inspect
import logging
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

import pluggy

from clforget.errors import UserError, first_line, unknown, within
from clforget.hashing import digest
from clforget.hookspecs import PROJECT, PluginHooks, StrategyHooks
from clforget.strategy import Strategy

log = logging.getLogger(__name__)

Plugin = str | Path | ModuleType | type[Strategy]
RESERVED_NAME = "train"


class Registry:
    """The strategies that can be named in one command."""

    def __init__(self, plugins: Iterable[Plugin] = ()) -> None:
        self.strategies: dict[str, type[Strategy]] = {}
        for entry in entry_points(group=PROJECT):
            try:
                self._add_module(entry.load())
            except Exception as error:  # one broken package must not take the others down
                log.warning("plugin %r could not be loaded: %s", entry.name, first_line(error))
        for plugin in plugins:
            with within(f"plugin {getattr(plugin, '__name__', plugin)}"):
                if isinstance(plugin, type):
                    self._add_strategy(plugin)
                else:
                    self._add_module(plugin if isinstance(plugin, ModuleType) else _import(Path(plugin)))

    def _add_module(self, module: ModuleType) -> None:
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(PluginHooks)
        manager.register(module)
        if not manager.hook.register_strategies.get_hookimpls():
            raise UserError("it needs a function register_strategies(register), marked with @hookimpl.")
        manager.hook.register_strategies(register=self._add_strategy)

    def _add_strategy(self, strategy: type[Strategy]) -> None:
        name = getattr(strategy, "name", "")
        if not (issubclass(strategy, Strategy) and name.isidentifier() and name.islower()):
            raise UserError(f"{strategy.__name__} must be a Strategy with a lower-case name, like 'my_idea'.")
        if name == RESERVED_NAME or self.strategies.get(name, strategy) is not strategy:
            raise UserError(f"the name {name!r} is taken. Give {strategy.__name__} another.")
        with within(f"strategy {name}"):
            _check_hooks(strategy)
        self.strategies[name] = strategy


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"clforget_plugin_{digest(str(path.resolve()))}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError("there is no such Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"importing it raised {error!r}.") from error
    return module


def _check_hooks(strategy: type[Strategy]) -> None:
    """Refuse the slips that pluggy passes over in silence, each of which would train plain `naive`."""
    hooks = {name: spec for name, spec in vars(StrategyHooks).items() if not name.startswith("_")}
    for name, method in inspect.getmembers(strategy, inspect.isfunction):
        marked = hasattr(method, f"{PROJECT}_impl")
        if marked and name not in hooks:
            raise unknown("hook", name, hooks)
        if name not in hooks:
            continue
        if not marked:
            raise UserError(f"{name} would never be called. Mark it with @hookimpl.")
        offered = list(inspect.signature(hooks[name]).parameters)[1:]
        for argument in list(inspect.signature(method).parameters.values())[1:]:
            if argument.name not in offered:
                raise unknown(f"argument of {name}", argument.name, offered)
            if argument.default is not argument.empty:
                raise UserError(f"{name} would never receive {argument.name}. Remove its default.")
