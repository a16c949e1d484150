"""The comparison as CSV."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clforget.errors import printable
from clforget.reporting.captions import caveats, failed_runs
from clforget.reporting.formatting import COSTS
from clforget.reporting.stats.comparison import Comparison, Standing
from clforget.tracking.atomic_io import write_text
from clforget.tracking.results import Results

#: Where a spreadsheet would see a formula begin, whichever separator it splits the line at.
_FORMULA = re.compile(r'(?:^|[,;:|])[ "]*(?=[=+@-])| "*(?=[=+@-]\S)')


def write_csv(path: Path, results: Results, comparison: Comparison, standings: Sequence[Standing]) -> Path:
    """Unrounded. A strategy that never finished has a row too."""
    rows, notes = [], " ".join(caveats(results, comparison))
    for strategy in dict.fromkeys([*(standing.strategy for standing in standings), *comparison.failures]):
        row: dict[str, Any] = {"strategy": strategy.strip(), "baseline": comparison.baseline.strip(), "seeds": 0}
        row |= {"validation_average": None, "average": None, "average low": None, "average high": None}
        if standing := comparison.standings.get(strategy):
            row |= _numbers(standing)
        rows.append(row | {"failed_runs": failed_runs(results, strategy), "notes": notes})
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text := io.StringIO()).writerows(map(_inert, line) for line in lines)
    return write_text(path, text.getvalue())


def _numbers(standing: Standing) -> dict[str, Any]:
    row: dict[str, Any] = {"seeds": len({run.seed for run in standing.runs})}
    row["validation_average"] = standing.validation_average
    for name, estimate in sorted(standing.estimates.items(), key=lambda item: "/" in item[0]):
        row |= {name: estimate.mean, f"{name} low": estimate.low, f"{name} high": estimate.high}
        gap = standing.differences.get(name)
        parts = [gap.mean, gap.low, gap.high, gap.verdict] if gap else [None] * 4
        columns = ("difference", "difference low", "difference high", "verdict")
        row |= {f"{name} {column}": part for column, part in zip(columns, parts, strict=True)}
    return row | {cost: getattr(standing, cost) for cost in COSTS}


def _inert(cell: Any) -> Any:
    """An apostrophe makes a spreadsheet read what follows as text."""
    return _FORMULA.sub(r"\g<0>'", printable(" ".join(cell.split()))) if isinstance(cell, str) else cell
