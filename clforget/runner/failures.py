"""A run that fails takes no other with it."""

import gc
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from clforget.errors import Diverged, Unwritable, UserError, cause_of
from clforget.tracking.atomic_io import safe_name, write_text
from clforget.tracking.folder import check_still_there
from clforget.tracking.mlflow.redaction import redacted_error
from clforget.tracking.ownership import is_ours, remove_ours, writing_ours
from clforget.utils import distributed

T = TypeVar("T")

FOLDER = "failures"


@dataclass(frozen=True)
class Failure:
    #: The run's.
    name: str
    cause: str
    diverged: bool = False
    #: Whether the cause lies in the scenario, the data or the arguments.
    is_user_error: bool = False
    traceback: Path | None = None
    #: What the results say in place of the cause, if that may not be written.
    redacted: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}" + (f" The traceback is in {self.traceback}." if self.traceback else "")


def attempt(work: Callable[[], T], name: str, out: Path, *, texts: bool) -> T | Failure:
    """Without `texts`, no message that may quote an example is written."""
    file = f"{FOLDER}/{safe_name(name)}.txt"
    try:
        try:
            result = work()
        finally:
            check_still_there(out)
    except Unwritable:
        raise
    except (Exception, SystemExit) as error:
        diverged, understood = isinstance(error, Diverged), isinstance(error, UserError)
        if distributed.world_size() > 1 and not diverged:  # the other processes may know nothing of it, and would wait
            raise
        kept, redacted = None, None if texts else redacted_error(error)
        trace = "".join([*traceback.format_tb(error.__traceback__), redacted]) if redacted else traceback.format_exc()
        if not understood and (is_ours(out, file) or not (out / file).exists()):
            with writing_ours(out, [file]):
                kept = write_text(out / file, trace)
        failure = Failure(name, cause_of(error), diverged, understood and not diverged, kept, redacted)
    else:
        distributed.run_on_main(lambda: remove_ours(out, [file]))
        return result
    gc.collect()  # the failed run's model, which the next needs the room of
    torch.cuda.empty_cache()
    return failure


def summary(failures: Sequence[Failure], planned: int) -> str:
    if planned == 1:
        return str(failures[0])
    return "\n  ".join([f"{len(failures)} of {planned} runs failed.", *map(str, failures)])
