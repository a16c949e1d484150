"""Writing files so that a kill leaves the old version or the new one, and never a part."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clforget.errors import UserError
from clforget.hashing import digest


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, version: int, content: dict[str, Any], indent: int | None = None) -> None:
    text = json.dumps({"format": version, **content}, indent=indent, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        found = content.pop("format")
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from None
    if found > version:
        raise UserError(f"{path} has format {found}, from a later clforget. Upgrade to read it.")
    return content


def made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"nothing can be written to {folder}: {error.strerror}. Choose another folder.") from None
    return folder


def absolute_if_folder(model: str | Path) -> str:
    """A model's folder in a form that holds from any other folder. A hub id stays as it is."""
    return str(Path(model).resolve() if Path(model).is_dir() else model)


def write_text(path: Path, text: str) -> Path:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")
    return path


def safe_name(name: str, longest: int = 60) -> str:
    """`name` if it can be a file name and an MLflow key anywhere, and otherwise a stand-in unique to it."""
    plain = re.sub(r"[^\w.\- ]+|\.{2,}", "_", name)[:longest].strip(" .")
    return name if plain == name else f"{plain}-{digest(name)[:6]}"
