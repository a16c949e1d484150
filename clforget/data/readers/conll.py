"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, islice

from clforget.data.table import Table
from clforget.errors import UserError
from clforget.tasks.labels import fold

ENDINGS = (".conll", ".iob", ".iob2", ".bio")
TAG = re.compile(r"O|[BIMESLU][-_]\S+", re.IGNORECASE)
TAG_HEADINGS = {"tag", "tags", "label", "labels", "ner", "ner_tags"}
LINES_SNIFFED = 200

Line = tuple[int, list[str]]


def parse_conll(text: str, origin: str, wanted: Sequence[str], columns: Sequence[str] | None) -> Table:
    """`wanted` begins with the names of the words' column and the tags'. `columns` names all fields."""
    lines = [(number, _fields(line)) for number, line in enumerate(io.StringIO(text, None), 1)]
    filled = [fields for _, fields in lines if fields and not fields[0].startswith(("#", "-DOCSTART-"))]
    if not filled:
        raise UserError("the file is empty.")
    width = len(columns) if columns else max(2, Counter(map(len, filled)).most_common(1)[0][0])
    header = filled.pop(0) if {*TAG_HEADINGS, *map(fold, wanted[1:2])} & set(map(fold, filled[0][1:])) else None
    if header and set(map(fold, wanted)) <= set(map(fold, header)):
        columns = columns or header
    known = {field for fields in filled for field in fields[1:]}

    def is_note(fields: list[str]) -> bool:
        """# is a word too, if the line goes on as the others do."""
        goes_on = len(fields) == width and any(TAG.fullmatch(field) or field in known for field in fields[-1:])
        return fields is header or fields[0].startswith("-DOCSTART-") or (fields[0].startswith("#") and not goes_on)

    kept = [(number, fields) for number, fields in lines if not (fields and is_note(fields))]
    sentences = [list(own) for has_word, own in groupby(kept, lambda line: bool(line[1])) if has_word]
    for number, fields in kept:
        if fields and len(fields) != width:
            expected = f"data.columns names {width}" if columns else f"{width} are expected"
            raise UserError(f"line {number} has {len(fields)} fields, and {expected}. Tabs or spaces part them.")
    places = zip(columns, range(width), strict=True) if columns else zip(wanted, _find(sentences, width), strict=False)
    cells = {name: [[fields[place] for _, fields in sentence] for sentence in sentences] for name, place in places}
    return Table(origin, cells, [sentence[0][0] for sentence in sentences])


def looks_like_conll(text: str) -> bool:
    """As against a table with a sentence in each row, whose lines differ in their number of words."""
    lines = [
        line.split() for line in islice(io.StringIO(text, None), LINES_SNIFFED) if not line.startswith(("#", "-DOC"))
    ]
    counts = Counter(len(fields) for fields in lines if fields)
    width, count = counts.most_common(1)[0] if counts else (0, 0)
    return width > 1 and count >= 0.9 * counts.total()


def _fields(line: str) -> list[str]:
    return [field.strip() for field in line.strip().split("\t")] if "\t" in line.strip() else line.split()


def _find(sentences: Sequence[Sequence[Line]], width: int) -> tuple[int, int]:
    """The words are the first field that is no line number. The tags are the last field that has nothing else."""
    fields = [[own[place] for sentence in sentences for _, own in sentence] for place in range(width)]
    tags = max((place for place in range(width) if all(map(TAG.fullmatch, set(fields[place])))), default=width - 1)
    others = [place for place in range(width) if place != tags]
    return next((place for place in others if not all(map(str.isdecimal, fields[place]))), others[0]), tags
