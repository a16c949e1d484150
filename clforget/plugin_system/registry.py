"""Finding what plugins bring: installed ones, plugin files, and objects handed over from Python."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

import pluggy

from clforget.data.source import Source
from clforget.errors import UserError, first_line, unknown
from clforget.hookspecs import PLUGIN_HOOKS, PROJECT, PluginHooks
from clforget.kinds import KINDS
from clforget.kinds.base import TaskKind
from clforget.migrations import BUILT_IN
from clforget.models.hf.family import FAMILIES, ModelFamily
from clforget.plugin_system import plugin_checks
from clforget.plugin_system.file_loader import import_file
from clforget.strategy import Strategy
from clforget.tasks.metrics.scores import METRICS, Metric
from clforget.utils.hashing import digest

log = logging.getLogger(__name__)

Plugin = str | Path | ModuleType | type[Strategy] | Metric | TaskKind | ModelFamily | type[Source]
T = TypeVar("T")


class NameTable(dict[str, T], Generic[T]):
    """The things of one sort that can be named. Asking for any other raises an error that says why it is missing."""

    def __init__(self, sort: str, problems: list[str], built_in: Mapping[str, T] | None = None) -> None:
        super().__init__(built_in or {})
        self.sort = sort
        self.origins = dict.fromkeys(self, BUILT_IN)
        #: The built-in names that a plugin has too. They mean the plugin's, so that no new one of ours breaks it.
        self.replaced: set[str] = set()
        self.refusals: dict[str, str] = {}
        self._problems = problems

    def __missing__(self, name: str) -> T:
        if name in self.refusals:
            raise UserError(self.refusals[name])
        raise UserError("\n  ".join([str(unknown(self.sort, name, self)), *self._problems]))


class Registry:
    """What one command can name. A faulty plugin is reported and left out, and the others load."""

    def __init__(self, plugins: Iterable[Plugin] = (), *, installed: bool = True) -> None:
        self.problems: list[str] = []
        #: The hash of each plugin file, by its path.
        self.files: dict[str, str] = {}
        self.strategies: NameTable[type[Strategy]] = NameTable("strategy", self.problems)
        self.metrics: NameTable[Metric] = NameTable("metric", self.problems, METRICS)
        self.kinds: NameTable[TaskKind] = NameTable("kind", self.problems, KINDS)
        self.models: NameTable[ModelFamily] = NameTable("model family", self.problems, FAMILIES)
        self.sources: NameTable[type[Source]] = NameTable("source", self.problems)
        for origin, entry in _installed() if installed else []:
            with self._reporting(f"{entry.name} ({origin})"):
                self._add(entry.load(), origin, f"{entry.name} ({origin})", asked_for=False)
        for plugin in as_list(plugins):
            is_file = isinstance(plugin, str | Path)
            if is_file and not (Path(str(plugin)).is_file() and str(plugin).endswith(".py")):
                raise UserError(f"plugin {plugin}: there is no such Python file.")
            if is_file:
                self.files[str(Path(str(plugin)).resolve())] = digest(Path(str(plugin)).read_bytes())
            label = str(plugin if is_file else getattr(plugin, "__name__", getattr(plugin, "name", plugin)))
            with self._reporting(label):
                self._add(import_file(Path(label)) if is_file else plugin, label if is_file else "Python", label)

    @contextmanager
    def _reporting(self, label: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
            self.problems.append(f"plugin {label}: {cause}")
            log.warning("%s", self.problems[-1])

    def _add(self, plugin: Any, origin: str, label: str, *, asked_for: bool = True) -> None:
        register = partial(self._register, origin=origin, label=label, asked_for=asked_for)
        if not isinstance(plugin, ModuleType):
            register(plugin)
            return
        plugin_checks.check_hooks(plugin, PLUGIN_HOOKS)
        if not any(hasattr(plugin, hook) for hook in PLUGIN_HOOKS):
            raise UserError(f"it needs a function marked with @hookimpl, one of: {', '.join(PLUGIN_HOOKS)}.")
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(PluginHooks)
        manager.register(plugin)
        for hook in PLUGIN_HOOKS:
            getattr(manager.hook, hook)(register=register)

    def _register(self, item: Any, origin: str, label: str, *, asked_for: bool) -> None:
        with self._reporting(label):
            table, check = self._place_for(item)
            name: Any = getattr(item, "name", None)
            if isinstance(name, str) and name in table and table.origins[name] == BUILT_IN != origin:
                if _same(table[name], item):
                    return
                del table[name], table.origins[name]
                table.replaced.add(name)
            try:
                check(item)
                if name in table and not _same(table[name], item):
                    raise UserError(f"the name is taken ({table.origins[name]}). Give it another.")
            except UserError as error:
                refusal = f"{table.sort} {name or item.__name__}: {error}"
                # Whoever passed it in means this one by the name, and must not get the other's results.
                if isinstance(name, str) and (asked_for or name not in table):
                    table.pop(name, None)
                    table.refusals[name] = f"plugin {label}: {refusal}"
                raise UserError(refusal) from None
            table[item.name], table.origins[item.name] = item, origin

    def _place_for(self, item: Any) -> tuple[NameTable[Any], Callable[[Any], None]]:
        if isinstance(item, type) and issubclass(item, Strategy):
            return self.strategies, plugin_checks.check_strategy
        if isinstance(item, type) and issubclass(item, Source):
            return self.sources, plugin_checks.check_source
        if isinstance(item, Metric):
            return self.metrics, plugin_checks.check_metric
        if isinstance(item, TaskKind):
            return self.kinds, plugin_checks.check_kind
        if isinstance(item, ModelFamily):
            return self.models, lambda family: plugin_checks.check_name(family.name, hyphens=True)
        raise UserError(
            f"{item!r:.80} is not a subclass of Strategy or Source, nor an instance of Metric, TaskKind or ModelFamily."
        )


def _installed() -> list[tuple[str, EntryPoint]]:
    """Each entry point with its origin. Ours come first, so that any other package can take one of their names."""
    entries = entry_points(group=PROJECT)
    # A package's name is parsed anew at each use, along with its README.
    names = {package: package.name for package in {entry.dist for entry in entries} if package}
    origins = {package: BUILT_IN if name == PROJECT else f"{name} {package.version}" for package, name in names.items()}
    found = [(origins[entry.dist] if entry.dist else entry.module, entry) for entry in entries]
    return sorted(found, key=lambda pair: (pair[0] != BUILT_IN, pair[0]))


def as_list(plugins: Iterable[Plugin] | Any) -> list[Plugin]:
    return [plugins] if isinstance(plugins, str) or not isinstance(plugins, Iterable) else list(plugins)


def _same(known: Any, item: Any) -> bool:
    """A strategy may come twice: installed, and by its file."""
    files = getattr(known, "_files", None)
    return known is item or (files is not None and (files, known.__name__) == (item._files, item.__name__))
