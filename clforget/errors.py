"""Mistakes that the user can mend, and the wording of their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

MOST_NAMES_LISTED = 20


class UserError(ValueError):
    """A mistake in a scenario, a data file, a plugin or an argument. The message gives the remedy."""


class Diverged(UserError):
    """A loss or an output that is not finite. A search for settings goes on past it."""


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


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
