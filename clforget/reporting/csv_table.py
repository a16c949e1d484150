"""The comparison as LaTeX, for a paper, and as CSV, for anything else."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clforget.errors import printable
from clforget.reporting.captions import caption, caveats, failed_runs, failed_share
from clforget.reporting.formatting import HEADINGS, MISSING, ScoreFormat, metrics_of
from clforget.reporting.stats.comparison import Comparison, Standing
from clforget.reporting.stats.intervals import NOT_DISTINGUISHABLE
from clforget.tracking.atomic_io import write_text
from clforget.tracking.results import Results

COSTS = ("train_seconds", "peak_bytes", "state_bytes", "trainable_parameters")
#: Where a spreadsheet would see a formula begin, whichever separator it splits the line at.
_FORMULA = re.compile(r'(?:^|[,;:|])[ "]*(?=[=+@-])| "*(?=[=+@-]\S)')
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", MISSING: "--", "\n": " "},
    }
)


def write_csv(path: Path, results: Results, comparison: Comparison, standings: Sequence[Standing]) -> Path:
    """Unrounded. A strategy that never finished has a row too."""
    rows, notes = [], " ".join(caveats(results, comparison))
    for strategy in _strategies(comparison, standings):
        row: dict[str, Any] = {"strategy": strategy.strip(), "baseline": comparison.baseline.strip(), "seeds": 0}
        row |= {"validation_average": None, "average": None, "average low": None, "average high": None}
        if standing := comparison.standings.get(strategy):
            row |= _numbers(standing)
        rows.append(row | {"failed_runs": failed_runs(results, strategy), "notes": notes})
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text := io.StringIO()).writerows(map(_inert, line) for line in lines)
    return write_text(path, text.getvalue())


def write_latex(path: Path, results: Results, comparison: Comparison, standings: Sequence[Standing]) -> Path:
    metrics = metrics_of(standings)

    def number(text: str) -> str:
        return "--" if text == MISSING else "$" + text.replace("±", r" \pm ").replace("∞", r"\infty") + "$"

    headings = [*(HEADINGS[name].capitalize() for name in metrics), r"$\Delta$ average", "Seconds"]
    rows = []
    for strategy in _strategies(comparison, standings):
        cells = ["--"] * len(headings)
        if standing := comparison.standings.get(strategy):
            gap = standing.differences.get("average")
            mark = r"$^\dagger$" if gap and gap.verdict == NOT_DISTINGUISHABLE else ""
            cells = [number(ScoreFormat.of(results, name).interval(standing.estimates.get(name))) for name in metrics]
            cells += [
                number(ScoreFormat.of(results).interval(gap, signed=True)) + mark,
                f"{standing.train_seconds:.0f}",
            ]
        cells += [failed_share(results, strategy)] * bool(results.failed)
        rows.append(" & ".join([rf"\texttt{{{_latex(strategy)}}}", *cells]) + r" \\")
    headings += ["Failed runs"] * bool(results.failed)
    about = _latex(" ".join([f"{results.scenario}.", caption(results, comparison), *caveats(results, comparison)]))
    about += rf" $\Delta$ is paired with \texttt{{{_latex(comparison.baseline)}}};"
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{about} $\dagger$ is {NOT_DISTINGUISHABLE} from it.}}",
        rf"\begin{{tabular}}{{l{'r' * len(headings)}}}",
        r"\toprule",
        " & ".join(["Strategy", *headings]) + r" \\",
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return write_text(path, "\n".join(lines) + "\n")


def _strategies(comparison: Comparison, standings: Sequence[Standing]) -> list[str]:
    return list(dict.fromkeys([*(standing.strategy for standing in standings), *comparison.failures]))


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


def _latex(text: str) -> str:
    return printable(" ".join(text.split())).translate(_LATEX)
