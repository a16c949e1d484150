"""The comparison as a table for a paper."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import stdev
from typing import NamedTuple

from clforget.errors import UserError, printable, unknown
from clforget.reporting.captions import caption, caveats, failed_share
from clforget.reporting.formatting import COSTS, HEADINGS, MISSING, ScoreFormat, cost_of, metrics_of
from clforget.reporting.stats.comparison import Comparison, Standing
from clforget.reporting.stats.intervals import NOT_DISTINGUISHABLE
from clforget.tracking.results import Results

#: The columns of numbers that fit beside the names, in one column of a two-column page and across both.
NARROW, WIDE = 3, 8
USUAL = ("overall_accuracy", "average", "forgetting", "robustness")
DIFFERENCE = "difference"
COST_NAMES = {
    "seconds": "train_seconds",
    "memory": "peak_bytes",
    "stored": "state_bytes",
    "weights": "trainable_parameters",
}
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", MISSING: "--", "\n": " "},
    }
)


@dataclass(frozen=True)
class TableOptions:
    title: str | None = None
    #: By strategy.
    names: Mapping[str, str] = field(default_factory=dict)
    columns: Sequence[str] = ()
    #: Whether ± is the standard deviation over seeds, and not half of the interval.
    std: bool = False


class Cell(NamedTuple):
    text: str
    #: Higher is better, as it is rounded in the table. None takes no part in that.
    merit: float | None = None


def latex_table(results: Results, comparison: Comparison, standings: Sequence[Standing], options: TableOptions) -> str:
    if options.std and min(len({run.seed for run in own.runs}) for own in standings) < 2:
        raise UserError("a standard deviation needs at least two seeds of each strategy. Run with --seeds 0,1,2.")
    columns = _columns(results, standings, options.columns)
    names = {results.select(strategy)[0].strategy: name for strategy, name in options.names.items()}
    cells = {
        own.strategy: [_cell(results, comparison, own, key, options.std) for key in columns.values()]
        for own in standings
    }
    bounds = [own.strategy for own in standings if own.runs[0].is_upper_bound]
    rivals = [own for name, own in cells.items() if name not in bounds and name not in comparison.failures]
    best = [max((c.merit for c in column if c.merit is not None), default=None) for column in zip(*rivals, strict=True)]

    def row(strategy: str) -> str:
        own = cells.get(strategy, [Cell("--")] * len(columns))
        competes = len(rivals) > 1 and any(own is rival for rival in rivals)
        texts = [
            rf"{{\boldmath{cell.text}}}" if competes and cell.merit is not None and cell.merit == best[n] else cell.text
            for n, cell in enumerate(own)
        ]
        name = _latex(names[strategy]) if strategy in names else _breakable(strategy)
        name += " (upper bound)" * (strategy in bounds)
        name += f" ({failed_share(results, strategy)} runs failed)" * (strategy in comparison.failures)
        return " & ".join([name, *texts]) + r" \\"

    others = [name for name in dict.fromkeys([*cells, *comparison.failures]) if name not in bounds]
    environment = "table" if len(columns) <= NARROW else "table*"
    lines = [
        r"% Needs \usepackage{booktabs} and \usepackage{tabularx}.",
        rf"\begin{{{environment}}}",
        r"\centering\small\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{_caption(results, comparison, options, DIFFERENCE in columns.values(), names)}}}",
        rf"\begin{{tabularx}}{{\linewidth}}{{@{{}}>{{\raggedright\arraybackslash}}X{'r' * len(columns)}@{{}}}}",
        r"\toprule",
        " & ".join(["Strategy", *map(_heading, columns)]) + r" \\",
        *([r"\midrule", *map(row, others)] if others else []),
        *([r"\midrule", *map(row, bounds)] if bounds else []),
        r"\bottomrule",
        r"\end{tabularx}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _columns(results: Results, standings: Sequence[Standing], wanted: Sequence[str]) -> dict[str, str]:
    """From each heading to a metric, a cost, `score/<name>` or the difference."""
    scores = {name: (name, f"score/{name}") for name in results.score_metrics}
    known = {name: own for name, own in scores.items() if any(own[1] in s.estimates for s in standings)}
    known |= {name: (COSTS[cost][0].capitalize(), cost) for name, cost in COST_NAMES.items()}
    known |= {HEADINGS[name]: (HEADINGS[name].capitalize(), name) for name in metrics_of(standings)}
    if any("average" in own.differences for own in standings):
        known[DIFFERENCE] = ("Difference", DIFFERENCE)
    if not wanted:
        usual = [HEADINGS[name] for name in USUAL if HEADINGS[name] in known]
        wanted = (usual if "average" in known else [name for name in scores if name in known] or ["seconds"])[:NARROW]
    if strange := [name for name in wanted if name not in known]:
        raise unknown("column", strange[0], known)
    if len(wanted) > WIDE:
        raise UserError(f"at most {WIDE} columns fit on a page. Make two tables.")
    return dict(known[name] for name in wanted)


def _cell(results: Results, comparison: Comparison, standing: Standing, key: str, std: bool) -> Cell:
    if key in COSTS:
        text = cost_of(standing, key)
        return Cell(f"${text.replace(',', '{,}')}$", -float(text.replace(",", "")))
    is_gap, metric = key == DIFFERENCE, "average" if key == DIFFERENCE else key
    if (estimate := (standing.differences if is_gap else standing.estimates).get(metric)) is None:
        return Cell("--")
    units, seeds = ScoreFormat.of(results, metric), standing.by_seed[metric]
    if is_gap:
        theirs = comparison.standings[comparison.baseline].by_seed[metric]
        seeds = {seed: value - theirs[seed] for seed, value in seeds.items() if seed in theirs}
    mean = units.number(estimate.mean, signed=is_gap)
    spread = units.number((stdev(seeds.values()) if len(seeds) > 1 else None) if std else estimate.margin)
    text = rf"${mean}{{\scriptstyle\,\pm\,{spread}}}$".replace("∞", r"\infty").replace(MISSING, "-")
    if is_gap:
        return Cell(text + r"$^\dagger$" * (estimate.verdict == NOT_DISTINGUISHABLE))
    name = metric.partition("/")[2]
    lower_is_better = comparison.scales[name].lower_is_better if name else metric == "forgetting"
    return Cell(text, float(mean.replace("∞", "inf")) * (-1 if lower_is_better else 1))


def _caption(
    results: Results, comparison: Comparison, options: TableOptions, has_gaps: bool, names: Mapping[str, str]
) -> str:
    title = (options.title or results.scenario).rstrip(".")
    text = _latex(" ".join([f"{title}.", caption(results, comparison, std=options.std), *caveats(results, comparison)]))
    if has_gaps:
        baseline = _latex(names.get(comparison.baseline, comparison.baseline))
        text += (
            rf" The difference is of the average, paired with {baseline}; $\dagger$ is {NOT_DISTINGUISHABLE} from it."
        )
    return text


def _heading(text: str) -> str:
    """In several lines, so that it is no wider than its numbers."""
    words = [word[start : start + 12] for word in text.split() for start in range(0, len(word), 12)]
    lines = [f"{{}}{_latex(word)}" if word[0] in "[*" else _latex(word) for word in words]
    return lines[0] if len(lines) == 1 else r"\begin{tabular}[b]{@{}r@{}}" + r"\\".join(lines) + r"\end{tabular}"


def _breakable(strategy: str) -> str:
    parts = re.findall(r"[^(,+=_]{1,9}[(,+=_]?|[(,+=_]", " ".join(strategy.split()))
    return r"\texttt{" + r"\allowbreak{}".join(printable(part).translate(_LATEX) for part in parts) + "}"


def _latex(text: str) -> str:
    return printable(" ".join(text.split())).translate(_LATEX)
