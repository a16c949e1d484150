"""Fingerprints of users' code, so that an edit is never answered from the checkpoints of the code before it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor

from clforget.hashing import digest

PLAIN = (bool, int, float, str, bytes, tuple, list, dict)


def source_of(code: Callable[..., Any]) -> str:
    """Of a class or a function: by its module's file or, at a prompt or in a notebook, by what it computes."""
    return files_of(code) or behaviour_of(code)


def files_of(code: Callable[..., Any]) -> str | None:
    """A hash of the module that defines `code` and of the modules beside it that it imports from, as they are now."""
    try:
        modules = _with_neighbours(sys.modules[code.__module__], {})
        return digest([inspect.getsource(module) for module in modules.values()])
    except (OSError, TypeError, KeyError, AttributeError):
        return None


def behaviour_of(code: Callable[..., Any]) -> str:
    """A hash of the compiled code, and of the helpers and constants of its own module that it names."""
    return digest(_described(code, getattr(code, "__module__", None), set()))


def _with_neighbours(module: ModuleType, found: dict[str, ModuleType]) -> dict[str, ModuleType]:
    found[module.__name__] = module
    for value in vars(module).values() if module.__package__ else ():
        other = value if inspect.ismodule(value) else inspect.getmodule(value) if callable(value) else None
        if other and other.__package__ == module.__package__ and other.__name__ not in found:
            _with_neighbours(other, found)
    return found


def _described(value: Any, module: str | None, seen: set[int]) -> Any:
    if isinstance(value, Tensor):
        return digest(value)
    if type(value) in PLAIN:
        return repr(value)
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    value = inspect.unwrap(value) if inspect.isfunction(value) else value
    if not (inspect.isfunction(value) or inspect.isclass(value)) or value.__module__ != module or id(value) in seen:
        return None
    seen.add(id(value))
    if inspect.isclass(value):
        members = {name: own for name, own in vars(value).items() if callable(own) or not name.startswith("__")}
        return {name: _described(member, module, seen) for name, member in members.items()}
    named = [value.__globals__.get(name) for name in _names(value.__code__)]
    kept = [*(value.__defaults__ or ()), *(cell.cell_contents for cell in value.__closure__ or ())]
    return [_compiled(value.__code__), [_described(other, module, seen) for other in named + kept]]


def _names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    yield from (name for inner in code.co_consts if inspect.iscode(inner) for name in _names(inner))


def _compiled(value: Any) -> Any:
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, [_compiled(constant) for constant in value.co_consts]]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
