"""Writing files so that a kill leaves the old version or the new one, and never a part."""

import json
import logging
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from clforget.errors import Damaged, Unwritable, UserError, first_line
from clforget.utils import distributed
from clforget.utils.hashing import digest

log = logging.getLogger(__name__)

LOCK = ".lock"
UNFINISHED = ".unfinished-"
#: Where in a results folder we write. Its other folders are the user's, and another command may be at work in them.
WRITTEN_IN = (
    *(".", "predictions", "evidence", "diagnostics", "failures", "inputs"),
    *("base/**", "checkpoints/**", "ledger/**", "mlflow/**", "tuning/**"),
)
#: What Windows keeps for its devices.
DEVICE_NAMES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise Unwritable(
            f"{path} cannot be written: {getattr(error, 'strerror', None) or first_line(error)}. "
            "Make room or choose another folder. The same command then resumes from its last checkpoint."
        ) from None


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` if the block succeeds.

    A `durable` file is on the disk by then, and so outlasts a loss of power too.
    """
    temporary = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}{path.suffix}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            if durable:
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, while_waiting: str | None = None) -> Iterator[None]:
    """A block that one process at a time is in. The system frees the lock of a process that is killed."""
    lock = FileLock(folder / LOCK)
    if distributed.is_main_process():
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if while_waiting:
                    log.warning("%s", while_waiting)
                lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """A block in which no other command trains into `out`, cleared of what killed ones left half written."""
    with locked(out, f"another command is at work in {out}. This one waits for it, and then reuses what it did"):
        for folder in WRITTEN_IN if distributed.is_main_process() else ():
            for file in out.glob(f"{folder}/{UNFINISHED}*"):
                file.unlink(missing_ok=True)
        yield


def write_json(
    path: Path, version: int, content: dict[str, Any], indent: int | None = None, *, durable: bool = False
) -> None:
    text = json.dumps({"format": version, **content}, indent=indent, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n", durable=durable)


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        later = (found := content.pop("format")) > version
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is missing or damaged: {error}") from None
    if later:
        raise UserError(f"{path} has format {found}, from a later clforget. Upgrade to read it.")
    return content


def write_checked(path: Path, version: int, content: dict[str, Any], *, durable: bool = False) -> None:
    """For JSON that later work builds on, where one changed digit must not pass."""
    write_json(path, version, {"checksum": _checksum(content), **content}, durable=durable)


def read_checked(path: Path, version: int) -> dict[str, Any]:
    content = read_json(path, version)
    if content.pop("checksum", None) != _checksum(content):
        raise Damaged(f"{path} is damaged: it is not as it was written.")
    return content


def read_if_whole(path: Path, version: int) -> dict[str, Any] | None:
    """For what can be done again."""
    try:
        return read_checked(path, version) if path.exists() else None
    except Damaged:
        log.warning("%s is damaged, and is made again", path)
        return None


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"nothing can be written to {folder}: {error.strerror}. Choose another folder.") from None
    return folder


def absolute_if_folder(model: str | Path) -> str:
    """A model's folder in a form that holds from any other folder. A hub id stays as it is."""
    return str(Path(model).resolve() if Path(model).is_dir() else model)


def write_text(path: Path, text: str, *, durable: bool = False) -> Path:
    with replacing(path, durable=durable) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    return path


def safe_name(name: str, longest: int = 60) -> str:
    """`name` if it can be a file name and an MLflow key anywhere, and otherwise a stand-in unique to it.

    `longest` is in bytes, which is how file systems count.
    """
    plain = re.sub(r"[^\w.\- ]+|\.{2,}", "_", name).encode()[:longest].decode(errors="ignore").strip(" .")
    if DEVICE_NAMES.fullmatch(plain):
        plain = f"_{plain}"
    return name if plain == name else f"{plain}-{digest(name)[:6]}"
