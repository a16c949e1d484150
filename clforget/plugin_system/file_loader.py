"""Importing a plugin from its file. Like a script, it can import the modules beside it."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from clforget.utils.code_hashing import own_files
from clforget.utils.hashing import digest

#: The folders that were put on the path, and the files in them that nothing else had imported.
_folders: set[str] = set()
_helpers: set[str] = set()


def import_file(path: Path) -> ModuleType:
    file = path.resolve()
    if beside := own_files(file, file.parent)[1:]:
        _make_importable(set(map(str, beside)), str(file.parent))
    spec = importlib.util.spec_from_file_location(f"clforget_plugin_{digest(str(file))}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source: a cached compilation goes by the second, and would miss a quick edit.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _make_importable(files: set[str], folder: str) -> None:
    """Afresh, since they may have been edited, or have the names of another plugin's."""
    for name, module in list(sys.modules.items()):
        if (file := getattr(module, "__dict__", {}).get("__file__")) in _helpers:
            del sys.modules[name]
        else:
            files.discard(file)
    _helpers.update(files)
    if folder in _folders or folder not in sys.path:
        _folders.add(folder)
        earlier = [entry for entry in sys.path if entry in _folders and entry != folder]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), folder, *earlier]
    importlib.invalidate_caches()
