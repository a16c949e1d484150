"""Checkpoints at the end of a task and inside one. `keys` says what they are called."""

import filecmp
import logging
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from clforget.errors import UserError, unknown
from clforget.migrations import migrated_checkpoint
from clforget.tasks.task import Task
from clforget.tracking.atomic_io import UNFINISHED, locked, read_if_whole, replacing, write_checked
from clforget.tracking.checkpoints.schema import CheckpointInfo
from clforget.tracking.checkpoints.serialization import ADOPTED, FORMAT, MANIFEST, STATE, WEIGHTS, Bundle
from clforget.tracking.checkpoints.task_metadata import restored_record
from clforget.training.learner import Learner, TaskRecord
from clforget.utils import distributed
from clforget.utils.hashing import digest

log = logging.getLogger(__name__)

INSIDE = "inside-"
#: An empty file, which says that the checkpoint's tensors were deleted on purpose.
CLEANED = "cleaned"
#: Says which checkpoint has a file of some content.
TWINS = "ledger/twins"


class Cleaned(UserError):
    """The weights that are needed were deleted on purpose."""


class Checkpoint(Bundle):
    """A folder with the weights, the strategies' state, and the predictions made there."""

    def __init__(self, out: Path, key: str) -> None:
        super().__init__(out / "checkpoints" / key)
        self.out, self.key = out, key

    def about(self) -> CheckpointInfo:
        return cast(CheckpointInfo, migrated_checkpoint(self.manifest()))

    def locked(self) -> AbstractContextManager[None]:
        """Runs that go side by side may share it. One does the work, and the other then finds it done."""
        return locked(self.folder)

    @property
    def is_cleaned(self) -> bool:
        return (self.folder / CLEANED).exists() and self.exists()

    def tensor_files(self) -> list[Path]:
        return [file for name in (WEIGHTS, STATE, ADOPTED) if (file := self.folder / name).exists()]

    def clean(self) -> None:
        """Its description and its predictions stay."""
        (self.folder / CLEANED).touch()
        _remove(self.tensor_files())

    def remove(self) -> None:
        _remove([self.folder])

    def check_has_weights(self) -> None:
        if self.is_cleaned:
            raise Cleaned(
                f"this needs the weights from the end of {self.about()['task']['name']}, which clforget clean deleted. "
                "To train them again, run the scenario with another --out."
            )

    def load(self, device: torch.device) -> tuple[dict[str, torch.Tensor], Any]:
        self.check_has_weights()
        return super().load(device)

    def is_usable(self) -> bool:
        """A damaged one is cleared away, with all that was computed from it."""

        def look() -> bool:
            if self.is_cleaned or self.is_whole():
                _remove(self.folder.glob(f"{INSIDE}*"))
                return True
            if self.exists():
                log.warning("%s is damaged, so its task is trained again", self.folder)
            _remove(file for file in self.folder.glob("[!.]*") if not file.name.startswith(INSIDE))
            return False

        return distributed.run_on_main(look)

    def record(self) -> TaskRecord:
        return restored_record(self.about()["record"])

    def chain(self) -> list["Checkpoint"]:
        """Those of all its tasks, from the first to itself."""
        chain = [self]
        for _ in range(self.about()["position"] - 1):
            chain.insert(0, Checkpoint(self.out, chain[0].about()["previous"]))
        return chain

    def after(self, task: str | None) -> "Checkpoint":
        """The one in its chain at which `task` ended. None is the last."""
        by_task = {link.about()["task"]["name"]: link for link in self.chain()}
        if task is not None and task not in by_task:
            raise unknown("task", task, by_task)
        return self if task is None else by_task[task]

    def copied_to(self, out: Path) -> "Checkpoint":
        copy = Checkpoint(out, self.key)
        if copy.folder.resolve() != self.folder.resolve() and not copy.is_whole():
            if not self.is_cleaned:
                self.verify()
                (copy.folder / CLEANED).unlink(missing_ok=True)
            files = [file for file in self.folder.glob("[!.]*") if file.is_file()]
            for file in sorted(files, key=lambda file: file.name == MANIFEST):
                with replacing(copy.folder / file.name, durable=True) as temporary:
                    shutil.copyfile(file, temporary)
            if not self.is_cleaned and not copy.is_whole():  # `out` had earlier checkpoints of its own
                copy.adopt({place.folder for place in self.places().values()} - {""}, source=self)
        return copy

    def save(self, weights: Mapping[str, torch.Tensor], states: Any, about: CheckpointInfo) -> None:
        def write() -> None:
            # A short task does not wait for the disk. If power fails, checksums show it, and the task is redone.
            inside = list(self.folder.glob(f"{INSIDE}*"))
            previous = Checkpoint(self.out, about["previous"]) if about["position"] > 1 else None
            self.write(weights, states, about, durable=bool(inside), previous=previous)
            self._share_with_twin(durable=bool(inside))
            _remove(inside)

        distributed.run_on_main(write)

    def scored(self, key: str) -> dict[str, Any] | None:
        return distributed.run_on_main(lambda: read_if_whole(self.folder / f"predictions-{key}.json", FORMAT))

    def save_scored(self, key: str, scored: dict[str, Any]) -> None:
        distributed.run_on_main(lambda: write_checked(self.folder / f"predictions-{key}.json", FORMAT, scored))

    def has_features(self, key: str) -> bool:
        return self._features(key).is_whole()

    def features(self, key: str) -> np.ndarray:
        return self._features(key).load(torch.device("cpu"))[1].numpy()

    def save_features(self, key: str, features: torch.Tensor) -> None:
        self._features(key).write({}, features, {})

    def _share_with_twin(self, *, durable: bool) -> None:
        """Strategies often learn the first task alike. A hard link keeps those weights once, and either may go."""
        own, link = self.folder / WEIGHTS, self.folder / f"{UNFINISHED}link"
        note = self.out / TWINS / f"{digest(self.manifest()['checksums'][WEIGHTS], own.stat().st_size)}.json"
        if twin := read_if_whole(note, 1):
            with suppress(OSError):  # the twin is gone, or the file system has no hard links
                if filecmp.cmp(other := Checkpoint(self.out, twin["key"]).folder / WEIGHTS, own, shallow=False):
                    if durable:
                        with other.open("rb+") as file:
                            os.fsync(file.fileno())
                    os.link(other, link)
                    link.replace(own)
                    link.unlink(missing_ok=True)  # renaming a file to its own other name leaves both
                    return
        write_checked(note, 1, {"key": self.key})

    def _features(self, key: str) -> Bundle:
        return Bundle(self.folder / f"features-{key}")


class MidTaskCheckpoint:
    """Checkpoints inside the task that is to end at `boundary`. Only the latest is kept."""

    def __init__(self, boundary: Checkpoint, minutes: float) -> None:
        self._folder, self._seconds = boundary.folder, 60 * minutes
        self._since = time.monotonic()

    def due(self) -> bool:
        return distributed.run_on_main(lambda: time.monotonic() - self._since >= self._seconds)

    def keep(self, updates: int, weights: Mapping[str, torch.Tensor], state: Any) -> None:
        def write() -> None:
            new = self._folder / f"{INSIDE}{updates:012}"
            Bundle(new).write(weights, state, {"updates": updates}, durable=True)
            _remove(old for old in self._folder.glob(f"{INSIDE}*") if old != new)

        distributed.run_on_main(write)
        self._since = time.monotonic()

    def latest(self, device: torch.device) -> tuple[dict[str, torch.Tensor], Any] | None:
        def find() -> Path | None:
            for folder in sorted(self._folder.glob(f"{INSIDE}*"), reverse=True):
                if Bundle(folder).is_whole():
                    return folder
                if Bundle(folder).exists():
                    log.warning("%s is damaged, so its updates are made again", folder)
                _remove([folder])
            return None

        return Bundle(found).load(device) if (found := distributed.run_on_main(find)) else None


def resume(learner: Learner, tasks: Sequence[Task], checkpoints: Sequence[Checkpoint]) -> None:
    """Bring the learner to the end of `tasks`, each of which has its checkpoint."""
    for position in range(len(learner.run.tasks), len(tasks)):
        reshaped = checkpoints[position].record().reshaped
        if reshaped and position:  # so that `before_task` finds all as it did then
            learner.restore(*checkpoints[position - 1].load(learner.run.device))
        learner.add_task(tasks[position])
        if reshaped:
            with distributed.single_process():  # the main process may get here before the others need to
                learner.before_task()
    learner.restore(*checkpoints[-1].load(learner.run.device))


def needed_to_resume(end: Checkpoint) -> list[Checkpoint]:
    """Those whose tensors `resume` reads."""
    chain = end.chain()
    return [*(link for link, following in pairwise(chain) if following.record().reshaped), end]


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        if path.is_dir():
            (path / MANIFEST).unlink(missing_ok=True)  # first, so that a kill leaves nothing that looks damaged
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
