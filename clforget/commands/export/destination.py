"""The folder that an export goes to. It ends with one whole export, or stays as it was."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from clforget.errors import Damaged, Unwritable, UserError, first_line
from clforget.tracking.atomic_io import UNFINISHED, read_json, write_json

FORMAT = 2
ABOUT = "clforget.json"
#: The names that transformers and PEFT look for, and would take for a part of the new model.
LOADED = re.compile(
    r"(adapter_|generation_|tokenizer_|(pre)?processor_)?config\.json|(added_tokens|special_tokens_map)\.json"
    r"|(pytorch_|adapter_)?model\.(safetensors|bin)(\.index\.json)?|tokenizer\.json|chat_template\.(jinja|json)"
)


def seal(folder: Path, about: Mapping[str, Any]) -> None:
    """Write `clforget.json`, with a checksum of each of the other files."""
    files = {name: _checksum(folder / name) for name in _files(folder)}
    write_json(folder / ABOUT, FORMAT, {**about, "files": files}, indent=1)
    for name in files:  # safetensors writes for the owner alone, and a server may run as another user
        shutil.copymode(folder / ABOUT, folder / name)


class Destination:
    """`identity` is equal for exports of the very same model."""

    def __init__(self, folder: Path, identity: str, *, overwrite: bool) -> None:
        self._folder, self._identity, self._overwrite = folder, identity, overwrite
        with self._writing():
            self._replaceable()

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the same file system, from which files arrive by being renamed."""
        with self._writing():
            place = self._folder.resolve()
            nearest = next(folder for folder in (place, *place.parents) if folder.exists())
            with tempfile.TemporaryDirectory(dir=nearest, prefix=UNFINISHED) as name:
                yield Path(name)

    @contextmanager
    def taking(self, staged: Path) -> Iterator[None]:
        """If the block succeeds, the files of `staged` take the place of the earlier export's."""
        place, new = self._folder.resolve(), sorted(_files(staged), key=ABOUT.__ne__)
        with _alone_in(place):
            old = self._replaceable()  # again, since another export may have ended meanwhile
            for name in set(_files(self._folder)) - set(old):
                if name in new or LOADED.fullmatch(name):
                    raise UserError(
                        f"{self._folder / name} is not clforget's, and would be replaced or be loaded with the model. "
                        "Move it, or choose another --to."
                    )
            yield
            # In this order, clforget.json names every file of ours that is there, even after a kill.
            aside = staged / UNFINISHED
            leaving = [(place / name, aside / name) for name in sorted(old, key=ABOUT.__eq__)]
            _move_all([*leaving, *((staged / name, place / name) for name in new)])

    def _replaceable(self) -> list[str]:
        """The files of the earlier export, if it may be replaced."""
        folder = self._folder
        if not folder.exists() or (folder.is_dir() and all(f.name.startswith(UNFINISHED) for f in folder.iterdir())):
            return []
        if not (folder / ABOUT).is_file():
            raise UserError(f"{folder} is neither an empty folder nor an earlier export. Choose another --to.")
        about = read_json(folder / ABOUT, FORMAT)
        if not isinstance(written := about.get("files"), list | dict):  # format 1 has a list, without checksums
            raise Damaged(f"{folder / ABOUT} does not list an export's files. Choose another --to.")
        ours = [name for name in _files(folder) if name in written]
        if not self._overwrite:
            if about.get("identity") != self._identity:
                raise UserError(
                    f"{folder} holds another export, which a later run may have started from. "
                    "Choose another --to, or give --overwrite to replace it."
                )
            if edited := [name for name in ours if _checksum(folder / name) != about["files"][name]]:
                raise UserError(
                    f"{folder / edited[0]} has changed since it was exported. "
                    "Choose another --to, or give --overwrite to replace it."
                )
        return [*ours, ABOUT]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The errors of tokenizers and safetensors come from Rust, and are no OSError.
            cause = error.__context__ if isinstance(error, Unwritable) else error
            if not isinstance(cause, OSError) and "(os error " not in str(cause):
                raise
            reason = getattr(cause, "strerror", None) or first_line(cause or error)
            raise Unwritable(
                f"the export cannot be written to {self._folder}: {reason}. What was there is unchanged. "
                "Make room, or choose another --to."
            ) from None


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """It leaves no lock's file behind, nor an empty folder of its own making."""
    existed, lock = folder.exists(), folder / f"{UNFINISHED}lock"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
                if not existed:
                    folder.rmdir()


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Or none."""
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source.rename(target), source))
    except BaseException:
        for target, source in reversed(done):
            target.rename(source)
        raise


def _files(folder: Path) -> list[str]:
    """Without those of exports that are under way."""
    walk = os.walk(folder)  # it passes over a folder that another export removes meanwhile
    names = (Path(inner, name).relative_to(folder).as_posix() for inner, _, files in walk for name in files)
    return sorted(name for name in names if not name.startswith(UNFINISHED))


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
