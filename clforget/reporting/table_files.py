"""The comparison as LaTeX, for a paper, and as CSV, for anything else."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clforget.evidence.comparison import Comparison, Standing
from clforget.evidence.intervals import NOT_DISTINGUISHABLE
from clforget.reporting.units import HEADINGS, MISSING, Units, caption
from clforget.tracking.files import write_text
from clforget.tracking.results import Results

COSTS = ("train_seconds", "peak_bytes", "state_bytes", "trainable_parameters")
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", MISSING: "--", "\n": " "},
    }
)


def metrics_of(standings: Sequence[Standing]) -> list[str]:
    return [name for name in HEADINGS if any(name in standing.estimates for standing in standings)]


def write_csv(path: Path, comparison: Comparison, standings: Sequence[Standing]) -> Path:
    """Unrounded. No cell can be a formula: each text starts with a strategy's name or with a word of ours."""
    rows = []
    for standing in standings:
        row: dict[str, Any] = {"strategy": standing.strategy.strip(), "baseline": comparison.baseline.strip()}
        row |= {"seeds": len({run.seed for run in standing.runs}), "validation_average": standing.validation_average}
        for name, estimate in sorted(standing.estimates.items(), key=lambda item: item[0].startswith("score/")):
            row |= {name: estimate.mean, f"{name} low": estimate.low, f"{name} high": estimate.high}
            gap = standing.differences.get(name)
            parts = [gap.mean, gap.low, gap.high, gap.verdict] if gap else [None] * 4
            columns = ("difference", "difference low", "difference high", "verdict")
            row |= {f"{name} {column}": part for column, part in zip(columns, parts, strict=True)}
        rows.append(row | {cost: getattr(standing, cost) for cost in COSTS})
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    writer.writerows(rows)
    return write_text(path, text.getvalue())


def write_latex(path: Path, results: Results, comparison: Comparison, standings: Sequence[Standing]) -> Path:
    units, metrics = Units.of(results), metrics_of(standings)

    def number(text: str) -> str:
        return "--" if text == MISSING else "$" + text.replace("±", r" \pm ") + "$"

    headings = [*(HEADINGS[name].capitalize() for name in metrics), r"$\Delta$ average", "Seconds"]
    rows = []
    for standing in standings:
        gap = standing.differences.get("average")
        mark = r"$^\dagger$" if gap and gap.verdict == NOT_DISTINGUISHABLE else ""
        cells = [number(units.interval(standing.estimates.get(name))) for name in metrics]
        cells += [number(units.interval(gap, signed=True)) + mark, f"{standing.train_seconds:.0f}"]
        rows.append(" & ".join([rf"\texttt{{{standing.strategy.translate(_LATEX)}}}", *cells]) + r" \\")
    about = f"{results.scenario}: {caption(results)}.".translate(_LATEX)
    about += rf" $\Delta$ is paired with \texttt{{{comparison.baseline.translate(_LATEX)}}};"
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
