"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import io
from collections.abc import Sequence
from itertools import groupby

from clforget.data.table import Table
from clforget.errors import UserError

ENDINGS = (".conll", ".iob", ".iob2", ".bio")
PREFIXES = [f"{letter}-" for letter in "BIESLU"]


def parse_conll(text: str, origin: str, wanted: Sequence[str], columns: Sequence[str] | None) -> Table:
    """The first field is the word and the last its tag, unless `columns` names them all."""
    lines = [(number, line.strip()) for number, line in enumerate(io.StringIO(text, None), 1)]
    fields = [
        (number, line.split("\t") if "\t" in line else line.split()) for number, line in lines if not _is_note(line)
    ]
    sentences = [list(own) for filled, own in groupby(fields, lambda line: bool(line[1])) if filled]
    if not sentences:
        raise UserError("the file is empty.")
    for number, own in (line for sentence in sentences for line in sentence):
        if len(own) < max(2, len(columns or ())):
            raise UserError(f"line {number} has {len(own)} fields, and needs {' '.join(columns or ['word', 'tag'])}.")
    places = (
        {name: place for place, name in enumerate(columns)} if columns else dict(zip(wanted, (0, -1), strict=False))
    )
    cells = {name: [[own[place] for _, own in sentence] for sentence in sentences] for name, place in places.items()}
    return Table(origin, cells, [sentence[0][0] for sentence in sentences])


def looks_like_conll(text: str) -> bool:
    """For a .txt file: whether its first lines end in tags, as no header does."""
    lines = [line.split() for line in text[:2000].splitlines()[:-1] if line.strip() and not _is_note(line)][:5]
    return bool(lines) and all(len(own) > 1 and (own[-1] == "O" or own[-1][:2] in PREFIXES) for own in lines)


def _is_note(line: str) -> bool:
    """The word # has a tag after it, and a comment has more."""
    return line.startswith("-DOCSTART-") or (line.startswith("# ") and (" = " in line or line.startswith("# id ")))
