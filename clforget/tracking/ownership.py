"""Which files in a folder are ours to replace. Users point `--out` at folders that have files of their own."""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from clforget.errors import UserError
from clforget.migrations import is_from_format_1
from clforget.tracking.atomic_io import read_if_whole, write_checked

FORMAT = 1
#: Has a small file for each of ours, with its checksum. So commands that run side by side do not lose each other's.
LEDGER = "ledger"


def check_ours(folder: Path, names: Sequence[str]) -> None:
    """Refuse to go on if one of these is there, and is not as we left it."""
    for name in names:
        if (file := folder / name).exists() and not is_ours(folder, name):
            raise UserError(
                f"{file} is not clforget's, or has been edited, so it is not replaced. "
                "Move it, or keep the results in a folder of their own."
            )


def is_ours(folder: Path, name: str) -> bool:
    if not (file := folder / name).is_file():
        return False
    entry = read_if_whole(_entry(folder, name), FORMAT)
    if entry and entry["crc32"] in (None, zlib.crc32(file.read_bytes())):
        return True
    if entry is None:
        return is_from_format_1(file)
    # Results that are damaged are written again, as long as they can be told from somebody else's.
    return name == "results.json" and (is_from_format_1(file) or not _is_json(file))


def _is_json(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except ValueError as error:
        return getattr(error, "msg", None) == "Extra data"  # as in JSON Lines
    return True


@contextmanager
def writing_ours(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """A block that writes or removes these files. It is entered only if none of them is somebody else's."""
    check_ours(folder, names)
    for name in names:  # a kill in the block must not leave a file that looks edited
        write_checked(_entry(folder, name), FORMAT, {"crc32": None})
    try:
        yield
    finally:
        for name in names:
            if (file := folder / name).is_file():
                write_checked(_entry(folder, name), FORMAT, {"crc32": zlib.crc32(file.read_bytes())})
            else:
                _entry(folder, name).unlink(missing_ok=True)


def note_plots_of_format_1(folder: Path) -> None:
    """Before its results are written again, since nothing else tells them from a user's."""
    plots = [*folder.glob("retention.png"), *folder.glob("diagnostics/*.png")]
    names = [plot.relative_to(folder).as_posix() for plot in plots if is_from_format_1(plot)]
    with writing_ours(folder, [name for name in names if is_ours(folder, name)]):
        pass


def remove_ours(folder: Path, names: Sequence[str]) -> list[str]:
    """Returns those that it removed. Any that are somebody else's stay."""
    ours = [name for name in names if is_ours(folder, name)]
    with writing_ours(folder, ours):
        for name in ours:
            (folder / name).unlink()
    return ours


def _entry(folder: Path, name: str) -> Path:
    return folder / LEDGER / f"{name}.json"
