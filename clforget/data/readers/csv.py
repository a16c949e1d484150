"""CSV and TSV files as people save them. Every cell stays text, so `NA` and `007` are what they say."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from clforget.data.cells import LONGEST_CELL, TOO_LONG
from clforget.data.readers.encoding import NOT_TEXT
from clforget.data.readers.header import (
    HEADER_SEARCH_LINES,
    Grid,
    as_table,
    rank_as_header,
    refuse_late_header,
    unnamed_columns,
)
from clforget.data.table import Table
from clforget.errors import UserError

SEPARATORS = ",\t;|"
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


def parse_delimited(text: str, origin: str, wanted: Sequence[str], columns: Sequence[str] | None) -> Table:
    """`wanted` are the columns that the task reads: the row that names them is the header."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    if "\0" in text:
        raise UserError(
            f"line {text.count(chr(10), 0, text.index(chr(0))) + 1} holds a zero byte, so this is not a text table. "
            f"{NOT_TEXT}"
        )
    lines = io.StringIO(text, newline="").readlines()
    if columns:
        separator, skipped, header = _separator_without_header(lines, len(columns)), 0, list(columns)
    else:
        separator, skipped, header = _find_header(lines, wanted)
    # Spaces after a separator lay the table out if the header has them, or a quote follows. Otherwise they indent code.
    padded = f"{separator} " in lines[max(0, skipped - 1)] or re.search(f'(^|[{separator}]) +"', text, re.M)
    rows = _rows(lines[skipped:], separator, skipped, len(header), padded=bool(padded))
    unnamed = unnamed_columns(header)
    for line, cells in rows:
        if len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"line {line} has {len(cells)} cells, but there are {len(header)} columns. "
                f"Put quotes around a text that contains {separator!r}."
            )
        if any(cells[n].strip() for n in unnamed if n < len(cells)):
            raise UserError(
                f"line {line} has a cell under a column without a name, which may be the rest of a text. "
                f"Put quotes around a text that contains {separator!r}, or name the column in the header."
            )
    return as_table(origin, header, rows, wanted, declared=bool(columns))


def _split(line: str, separator: str) -> list[str]:
    cells = csv.reader([line[:LONGEST_CELL]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(cells, [])]


def _find_header(lines: Sequence[str], wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, the number of lines up to the header, and the header.

    Where no line has all the wanted names, the likeliest header is taken, to say what the columns are.
    """
    candidates = [
        (separator, number, _split(line, separator))
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1)
        for separator in SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise UserError("the file is empty.")
    best = max(candidates, key=lambda c: (*rank_as_header(c[2], wanted), -c[1]))
    names = [name.casefold() for name in wanted]
    later = (
        (number, _split(line, separator))
        for number, line in enumerate(lines, 1)
        if number > HEADER_SEARCH_LINES and all(name in line.casefold() for name in names)
        for separator in SEPARATORS
    )
    refuse_late_header(best[2], later, wanted)
    return best


def _separator_without_header(lines: Sequence[str], width: int) -> str:
    sample = list(islice(filter(str.strip, lines), HEADER_SEARCH_LINES))
    fits = Counter({s: sum(len(_split(line, s)) == width for line in sample) for s in "\t;|,"})
    fits["\t"] = max(fits["\t"], sum(line.count("\t") == width - 1 for line in sample))
    separator, count = fits.most_common(1)[0]
    if not count:
        raise UserError(f"columns has {width} names, but no line has {width} cells.")
    return separator


def _rows(lines: Sequence[str], separator: str, skipped: int, width: int, *, padded: bool) -> Grid:
    """The rows that are not empty, with their line numbers."""
    tabs = separator == "\t"
    if tabs:
        # Tab-separated text often has no quoting at all, and then a bare " must not swallow the next rows.
        plain = [(n, line.rstrip("\r\n").split("\t")) for n, line in enumerate(lines, skipped + 1) if line.strip()]
        quoted = [cell for _, cells in plain for cell in cells if cell.startswith('"')]
        whole = all(len(cells) >= width and not "".join(cells[width:]).strip() for _, cells in plain)
        if whole and not all(map(QUOTED_CELL.fullmatch, quoted)):
            return plain
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=padded)
    rows, start = [], skipped + 1
    try:
        for cells in reader:
            spanned = lines[start - skipped - 1 : reader.line_num] if tabs else []
            if sum(line.count("\t") >= width - 1 for line in spanned) > 1:
                raise csv.Error("a quote opens here and runs on over what look like further rows")
            if any(map(str.strip, cells)):
                rows.append((start, [cell if cell.startswith("  ") else cell.removeprefix(" ") for cell in cells]))
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(f"line {start}: {TOO_LONG} Is a quote left open there?") from None
        raise UserError(f'line {start}: {error}. A quoted cell must end in ", and a " inside it is "".') from None
    return rows
