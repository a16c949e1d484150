"""Mistakes that the user can mend, and the wording of their messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

MOST_NAMES_LISTED = 20
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class UserError(ValueError):
    """A mistake in a scenario, a data file, a plugin or an argument. The message gives the remedy."""


class Diverged(UserError):
    """A loss or an output that is not finite. A search for settings goes on past it."""


class Damaged(UserError):
    """A stored file that is missing, or is not as it was written."""


class Unwritable(UserError):
    """As on a full disk. No further run could keep its work, so the command stops."""


class RunsFailed(UserError):
    """Raised once the command's other runs have finished. `results` has those, and lists the ones that `failed`."""

    def __init__(self, message: str, results: Any = None, *, is_user_error: bool = False) -> None:
        super().__init__(message)
        self.results = results
        #: Whether every cause lies in the scenario, the data or the arguments.
        self.is_user_error = is_user_error


def unknown(what: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.5)
    hint = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(names[:MOST_NAMES_LISTED]) + (", …" if len(names) > MOST_NAMES_LISTED else "")
    return UserError(f"unknown {what} {name!r}.{hint} Valid: {listed or 'none'}.")


@contextmanager
def within(place: object) -> Iterator[None]:
    """Put `place` (a file, a task, a key) before the message of any mistake found in the block."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def cause_of(error: BaseException) -> str:
    """Why a run failed, in a line or two."""
    if isinstance(error, UserError):
        return str(error)
    said = ": ".join(filter(None, [type(error).__name__, str(error).strip().partition("\n")[0]]))
    if isinstance(error, MemoryError) or re.search(r"out of memory|(can't|cannot) allocate memory", said, re.I):
        graphs = " CUDA graphs can double a step's memory, so first try train.cuda_graphs=false." * ("CUDA" in said)
        return (
            f"out of memory ({said:.300}).{graphs} "
            "Lower train.batch_size and raise train.accumulate, or set train.gradient_checkpointing."
        )
    return " ".join([said.removesuffix(".") + ".", *getattr(error, "__notes__", [])])


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def printable(text: object) -> str:
    """For a terminal, which would obey the control characters in a label or a name. Line breaks and tabs stay."""
    return CONTROLS.sub(lambda sign: ascii(sign[0])[1:-1], str(text))
