"""What MLflow is to be told, as files that wait in the results folder. Training never talks to MLflow itself."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clforget.errors import Unwritable
from clforget.tracking.atomic_io import safe_name, write_checked
from clforget.tracking.mlflow.redaction import redacted_error
from clforget.utils import distributed

#: In format 1, a failure's cause was not redacted, and no message said whether examples may be sent.
FORMAT = 2
#: MLflow allows keys of 250 characters, and ours have a prefix.
LONGEST_NAME = 200

#: A metric's key, value and step.
Point = tuple[str, float, int]


@dataclass(frozen=True)
class Outbox:
    folder: Path
    experiment: str
    #: Tells the uploader, if this process has one.
    posted: Callable[[], None] = lambda: None

    def post(self, action: str, **arguments: Any) -> None:
        """`action` and the names of its arguments are stored. `MlflowUploader` says what each action calls."""
        if distributed.is_main_process():
            message = {"action": action, "experiment": self.experiment, "arguments": arguments}
            # A clock may tick slowly or be set back, so the messages that are waiting have the last word.
            number = max([time.time_ns(), *(_number(file) + 1 for file in messages_in(self.folder)[-1:])])
            write_checked(self.folder / f"{number}-{uuid.uuid4().hex[:8]}.json", FORMAT, message)
            self.posted()

    @contextmanager
    def run(self, key: str, name: str, parameters: Mapping[str, Any], tasks_done: int) -> Iterator["RunLog"]:
        """The run that an earlier command began under `key`, or else a new one."""
        self.post("begin", key=key, name=name, parameters=dict(_flattened(parameters)), tasks_done=tasks_done)
        log = RunLog(lambda points: self.post("log", key=key, points=points, timestamp=time.time_ns() // 10**6))
        try:
            yield log
        except BaseException as error:
            status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
            with suppress(Unwritable):
                log.flush()
                self.post("end", key=key, status=status, cause=redacted_error(error), redacted=True)
            raise
        log.flush()
        self.post("end", key=key, status="FINISHED")

    def attach(self, keys: Sequence[str], files: Sequence[Path], *, examples: bool = False) -> None:
        """`files` are in the results folder. Examples' texts go along only with `examples`."""
        if keys and files:
            out = self.folder.parents[1]
            names = [file.resolve().relative_to(out).as_posix() for file in files]
            self.post("attach", keys=keys, files=names, examples=examples)


class RunLog:
    """Gathers a run's points, under the names that MLflow shows."""

    def __init__(self, send: Callable[[list[Point]], None]) -> None:
        self._send = send
        self._points: list[Point] = []

    def losses(self, losses: Sequence[Mapping[str, float]], first_step: int) -> None:
        keys = {name: f"loss/{_key(name)}" for name in {name for terms in losses for name in terms}}
        self._log([(keys[n], value, s) for s, terms in enumerate(losses, first_step) for n, value in terms.items()])

    def validation(self, name: str, scores: Sequence[float]) -> None:
        self._log([(f"validation/{_key(name)}", score, epoch) for epoch, score in enumerate(scores, 1)])

    def scores(self, name: str, scores: Mapping[str, float | None], step: int) -> None:
        """The first of `scores` is the task's own, and is `score/<name>`. Others go under their metric."""
        groups = ["score", *map(_key, list(scores)[1:])]
        self._log([(f"{group}/{_key(name)}", v, step) for group, v in zip(groups, scores.values(), strict=True)])

    def series(self, name: str, values: Sequence[float | None]) -> None:
        """A value's step is its position."""
        self._log([(_key(name), value, step) for step, value in enumerate(values)])

    def diagnostics(self, values: Mapping[str, float | None], step: int) -> None:
        self._log([(f"diagnostics/{_key(name)}", value, step) for name, value in values.items()])

    def layers(self, values: Mapping[str, Mapping[str, float]]) -> None:
        """A layer's step is its position among those that changed."""
        self._log([(f"layers/{_key(n)}", v, s) for n, layers in values.items() for s, v in enumerate(layers.values())])

    def summary(self, values: Mapping[str, float | None]) -> None:
        self._log([(name, value, 0) for name, value in values.items()])

    def flush(self) -> None:
        points, self._points = self._points, []
        if points:
            self._send(points)

    def _log(self, points: Sequence[tuple[str, float | None, int]]) -> None:
        self._points += [(key, value, step) for key, value, step in points if value is not None]


def messages_in(folder: Path) -> list[Path]:
    """In the order in which they were posted."""
    return sorted(folder.glob("[0-9]*-*.json"), key=lambda file: (_number(file), file.name))


def _number(message: Path) -> int:
    return int(message.name.partition("-")[0])


def _key(name: str) -> str:
    """A name keeps its slashes, where MLflow allows them."""
    allowed = all(part and safe_name(part, LONGEST_NAME) == part for part in name.split("/"))
    return name if allowed and len(name) <= LONGEST_NAME else safe_name(name)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{_key(str(name))}.")
        else:
            yield prefix + _key(str(name)), str(value)
