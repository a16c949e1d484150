"""What a results folder remembers besides its runs: the defaults that it began with, and what was trained on."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from clforget.errors import Unwritable, UserError
from clforget.migrations import DEFAULTS, LATEST_DEFAULTS
from clforget.tasks.task import Task
from clforget.tracking.atomic_io import read_if_whole, replacing, write_checked
from clforget.tracking.ownership import LEDGER

FORMAT = 1
BEGAN = f"{LEDGER}/defaults.json"
INPUTS = "inputs"


def defaults_of(out: Path) -> int:
    """The version of the defaults under which its runs were made. A new folder gets today's."""
    if (kept := read_if_whole(out / BEGAN, FORMAT)) is None:
        scored = next(out.glob("checkpoints/*/predictions-*.json"), None)
        return 1 if scored and scored.read_bytes().startswith(b'{"format": 1,') else LATEST_DEFAULTS
    if kept["defaults"] not in DEFAULTS:
        raise UserError(f"{out} is from a later clforget. Upgrade to resume it.")
    return kept["defaults"]


def begin(out: Path) -> None:
    """Its defaults change only with its results, so that a command that is refused changes nothing."""
    keep_defaults(out, defaults_of(out))


def keep_defaults(out: Path, defaults: int) -> None:
    write_checked(out / BEGAN, FORMAT, {"defaults": defaults})


def check_still_there(out: Path) -> None:
    """Writing makes folders again, so nothing else would show that earlier checkpoints are gone."""
    if not (out / BEGAN).exists():
        raise Unwritable(f"{out} was deleted or moved while the command ran, and its work with it. Run it again.")


def keep_training_inputs(out: Path, task: Task) -> None:
    if task.training_inputs and not (file := out / INPUTS / f"{task.fingerprints['train']}.json").exists():
        write_checked(file, FORMAT, {"hashes": list(task.training_inputs)})


def training_inputs(out: Path, fingerprints: Iterable[str]) -> set[str]:
    """The hashes of the inputs of those training splits. Format 1 kept none."""
    kept = (read_if_whole(out / INPUTS / f"{fingerprint}.json", FORMAT) for fingerprint in set(fingerprints))
    return {own for split in kept if split for own in split["hashes"]}


def copy_over(earlier: Path, out: Path, names: Iterable[str]) -> None:
    """Files that are named by their content, so that one which is there already is the same."""
    for name in names:
        if (earlier / name).exists() and not (out / name).exists():
            with replacing(out / name) as temporary:
                shutil.copyfile(earlier / name, temporary)
