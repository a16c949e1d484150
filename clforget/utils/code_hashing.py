"""Fingerprints of users' code, so that an edit is never answered from the checkpoints of the code before it."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CellType, CodeType
from typing import Any, NamedTuple

from torch import Tensor

from clforget.hookspecs import PROJECT
from clforget.utils.hashing import digest

PLAIN = (bool, int, float, str, bytes, tuple, list, dict)
INSTALLED = ("site-packages", "dist-packages")


class FileHashes(NamedTuple):
    #: Comments, docstrings and layout do not change this one.
    of_syntax: str
    of_bytes: str


def source_of(code: Callable[..., Any]) -> str:
    """Of a class or a function: by its module's file or, in a script or a notebook, by what it computes."""
    in_a_script = getattr(code, "__module__", None) == "__main__"  # which on a worker is another file
    files = None if in_a_script else files_of(code)
    return files.of_syntax if files else behaviour_of(code)


def call_of(function: Callable[..., Any]) -> Any:
    """What a callable computes. One module has many, and the same function may be given other arguments."""
    if isinstance(function, partial):
        return [call_of(function.func), [_argument(value) for value in function.args], _argument(function.keywords)]
    if inspect.ismethod(function):
        return [call_of(function.__func__), _argument(vars(function.__self__))]
    if not inspect.isroutine(function) and not inspect.isclass(function):
        return [_home_of(type(function)), type(function).__qualname__, _argument(getattr(function, "__dict__", {}))]
    captured = [_argument(cell.cell_contents) for cell in getattr(function, "__closure__", None) or () if _plain(cell)]
    return [_home_of(function), behaviour_of(function), getattr(function, "__qualname__", ""), captured]


def _home_of(code: Callable[..., Any]) -> str:
    """Following the imports of a library such as scikit-learn takes seconds, and reading all of it does not."""
    package = sys.modules.get(str(getattr(code, "__module__", None)).partition(".")[0])
    folder = Path(getattr(package, "__file__", None) or "").parent
    return _package_in(folder) if folder.parent.name in INSTALLED else source_of(code)


@cache
def _package_in(folder: Path) -> str:
    return digest(*(file.read_bytes() for file in sorted(folder.rglob("*.py"))))


def _plain(cell: CellType) -> bool:
    """Whether it holds a value, or a function that holds none and so cannot lead back to this cell."""
    return not getattr(cell.cell_contents, "__closure__", None) or hasattr(cell.cell_contents, "__wrapped__")


def _argument(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _argument(item) for key, item in value.items()}
    if inspect.isroutine(value) or isinstance(value, partial):
        return call_of(value)
    return digest(value) if isinstance(value, Tensor) else re.sub(r" at 0x\w+", "", repr(value))


def files_of(code: Callable[..., Any]) -> FileHashes | None:
    """Of the module that defines `code` and of the modules beside it that it imports, as they are now."""
    try:
        file = Path(inspect.getfile(sys.modules[code.__module__])).resolve()
        depth = code.__module__.count(".") + (file.stem == "__init__")
        sources = [own.read_bytes() for own in own_files(file, file.parents[depth], code.__module__)]
        return FileHashes(digest(*map(_syntax, sources)), digest(*sources))
    except (OSError, TypeError, KeyError, AttributeError, IndexError):
        return None


def own_files(file: Path, root: Path, module: str = "") -> list[Path]:
    """`file`, and then those under `root` that it imports, at any remove. Other installed packages are not its own."""
    installed = root.name in INSTALLED
    found = [file]
    for current in found:
        for level, parts in _imports(current.read_bytes()):
            if level or (parts[0] == module.partition(".")[0] if installed else parts[0] != PROJECT):
                stem = (current.parents[level - 1] if level else root).joinpath(*parts)
                candidates = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                found += [other for other in candidates if other not in found and other.is_file()]
    return found


def behaviour_of(code: Callable[..., Any]) -> str:
    """A hash of the compiled code, and of the helpers and constants of its own module that it names."""
    return digest(_described(code, getattr(code, "__module__", None), set()))


@lru_cache(256)
def _syntax(source: bytes) -> str | bytes:
    """The syntax tree, written out again. Unlike `ast.dump`, that is the same in other versions of Python."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a module that is imported late, or never
        return source
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


@lru_cache(256)
def _imports(source: bytes) -> list[tuple[int, list[str]]]:
    """Each name that may be a module, with how many dots come before it. Imports inside functions count too."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing it says what is wrong
        return []
    names = [
        (getattr(node, "level", 0), f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split("."))
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    return [(level, parts[:length]) for level, parts in names for length in range(1, len(parts) + 1)]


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
