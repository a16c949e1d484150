"""CSV and TSV files as people save them. Every cell stays text, so `NA` and `007` are what they say."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from clforget.errors import UserError
from clforget.scenario.table import Table
from clforget.tasks.labels import fold

SEPARATORS = ",\t;|"
#: The header is looked for among this many lines, which leaves room for a title and notes above it.
HEADER_SEARCH_LINES = 50
LONGEST_CELL = 10_000_000
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')

Rows = list[tuple[int, list[str]]]


def parse_delimited(text: str, origin: str, wanted: Sequence[str], columns: Sequence[str] | None) -> Table:
    """`wanted` are the columns that the task reads: the row that names them is the header."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = io.StringIO(text, newline="").readlines()
    if columns:
        separator, skipped, header = _separator_without_header(lines, len(columns)), 0, list(columns)
    else:
        separator, skipped, header = _find_header(lines, wanted)
    rows = _rows(lines[skipped:], separator, skipped, len(header))
    named = {name: position for position, name in enumerate(header) if name}
    for name in wanted:
        if sum(fold(own) == fold(name) for own in header) > 1 and header.count(name) != 1:
            raise UserError(f"more than one column is called {name!r}. Rename the others.")
    if columns and rows and [fold(cell) for cell in rows[0][1]] == [fold(name) for name in columns]:
        raise UserError(f"line {rows[0][0]} is a header. Remove columns from the scenario.")
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"line {line} has {len(cells)} cells, but there are {len(header)} columns. "
                f"Put quotes around a text that contains {separator!r}."
            )
    # Files that were joined end to end repeat their header.
    rows = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows if cells != header]
    cells_by_name = {name: [cells[position] for _, cells in rows] for name, position in named.items()}
    ignored = [
        line for line, cells in rows for name, cell in zip(header, cells, strict=False) if cell.strip() and not name
    ]
    notes = (
        [f"{len(ignored)} cells under unnamed columns are ignored; the first is in line {ignored[0]}"]
        if ignored
        else []
    )
    return Table(origin, cells_by_name, [line for line, _ in rows], notes=notes)


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(lines: Sequence[str], wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, the number of lines up to the header, and the header.

    Where no line has all the wanted names, the likeliest header is taken, to say what the columns are.
    """
    names = {fold(name) for name in wanted}
    candidates = [
        (separator, number, _split(line, separator))
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1)
        for separator in SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise UserError("the file is empty.")
    return max(candidates, key=lambda c: (len(names & set(map(fold, c[2]))), sum(map(bool, c[2])) > 1, -c[1]))


def _separator_without_header(lines: Sequence[str], width: int) -> str:
    sample = list(islice(filter(str.strip, lines), HEADER_SEARCH_LINES))
    fits = Counter({s: sum(len(_split(line, s)) == width for line in sample) for s in "\t;|,"})
    fits["\t"] = max(fits["\t"], sum(line.count("\t") == width - 1 for line in sample))
    separator, count = fits.most_common(1)[0]
    if not count:
        raise UserError(f"columns has {width} names, but no line has {width} cells.")
    return separator


def _rows(lines: Sequence[str], separator: str, skipped: int, width: int) -> Rows:
    """The rows that are not empty, with their line numbers."""
    tabs = separator == "\t"
    if tabs:
        # Tab-separated text often has no quoting at all, and then a bare " must not swallow the next rows.
        plain = [(n, line.rstrip("\r\n").split("\t")) for n, line in enumerate(lines, skipped + 1) if line.strip()]
        quoted = [cell for _, cells in plain for cell in cells if cell.startswith('"')]
        whole = all(len(cells) >= width and not "".join(cells[width:]).strip() for _, cells in plain)
        if whole and not all(map(QUOTED_CELL.fullmatch, quoted)):
            return plain
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    rows, start = [], skipped + 1
    try:
        for cells in reader:
            spanned = lines[start - skipped - 1 : reader.line_num]
            if tabs and sum(line.count("\t") >= width - 1 for line in spanned) > 1:
                raise csv.Error("a quote opens here and runs on over what look like further rows")
            if any(cell.strip() for cell in cells):
                rows.append((start, cells))
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'line {start}: {error}. A quoted cell must end in ", and a " inside it is "".') from None
    return rows
