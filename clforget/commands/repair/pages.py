"""A repair as a table for the terminal, a plot, `repair.json` and the model's card."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, product
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from rich import box
from rich.table import Table
from rich.text import Text

from clforget.commands.audit.findings import Finding
from clforget.commands.audit.pages import units_of
from clforget.commands.export.model_card import escaped
from clforget.commands.repair.outcome import Candidate, Repair
from clforget.errors import printable
from clforget.reporting.colours import PALETTE
from clforget.tracking.atomic_io import replacing, write_json
from clforget.tracking.ownership import writing_ours

FORMAT = 1
JSON, PLOT = "repair.json", "repair.png"
#: Of the tasks, and of the probes.
MOST_PLOTTED = 3


def write_files(found: Repair) -> None:
    content = {key: value for key, value in asdict(found).items() if key != "folder"}
    content["model"] = found.model and str(found.model)
    for group in ("candidates", "tested"):
        for row, candidate in zip(content[group], getattr(found, group), strict=True):
            row["passed"] = candidate.passed
    with writing_ours(found.folder, [JSON, PLOT]):
        _plot(found, found.folder / PLOT)
        write_json(found.folder / JSON, FORMAT, content, indent=1)


def repair_tables(found: Repair) -> list[Table]:
    tables = []
    for rows, candidates in (("validation", found.candidates), ("test", found.tested)):
        if candidates:
            headings, *cells = _cells(candidates)
            table = Table(title=Text(f"On {rows} rows", "bold"), box=box.SIMPLE_HEAD, title_justify="left")
            for place, heading in enumerate(headings):
                table.add_column(Text(printable(heading)), justify="right" if place else "left")
            for row in cells:
                table.add_row(*map(Text, row))
            tables.append(table)
    return tables


def model_card(found: Repair, auto_class: str) -> str:
    headings, *cells = _cells(found.tested)
    table = [list(map(escaped, headings)), ["---", *["--:"] * (len(headings) - 1)], *cells]
    base, tuned = (escaped(Path(name).name if Path(name).is_absolute() else name) for name in (found.base, found.tuned))
    parts = [
        "---\nlibrary_name: transformers\ntags: [clforget, continual-learning]\n---",
        f"# {tuned}, repaired",
        f"This is {tuned}, a fine-tune of {base}, after the repair that clforget chose: {found.chosen}. "
        f"It loads with `transformers.{auto_class}.from_pretrained`, and takes the same inputs as before.",
        "These are its scores on test rows, which had no part in the choice.",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    return "\n\n".join(parts) + "\n"


def _cells(candidates: Sequence[Candidate]) -> list[list[str]]:
    rows = [
        [own.name, *(units_of(f).number(f.tuned) for f in own.findings), "passes" if own.passed else "fails"]
        for own in candidates
    ]
    return [["repair", *map(_label, candidates[0].findings), "gate"], *rows]


def _label(finding: Finding) -> str:
    return f"{finding.name}: {finding.metric}" + " (%)" * units_of(finding).percent


def _plot(found: Repair, path: Path) -> None:
    first = found.candidates[0].findings
    tasks, probes = (
        [n for n, own in enumerate(first) if own.role == role][:MOST_PLOTTED] for role in ("task", "probe")
    )

    def point(candidate: Candidate, *places: int) -> list[float]:
        findings = (candidate.findings[place] for place in places)
        return [float("nan") if own.tuned is None else own.tuned * units_of(own).factor for own in findings]

    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(2.2 + 4.4 * len(probes), 0.4 + 3.4 * len(tasks)), layout="constrained")
        panels: Any = figure.subplots(len(tasks), len(probes), squeeze=False)
        for axes, (task, probe) in zip(panels.flat, product(tasks, probes), strict=True):
            for number, (family, group) in enumerate(groupby(found.candidates, lambda own: own.family), 1):
                points = [point(own, probe, task) for own in group]
                axes.plot(*zip(*points, strict=True), "o-", color=PALETTE[number - 1], label=family)
            for own in found.candidates:
                if own.passed:
                    ring = {"ms": 15, "label": "chosen"} if own.name == found.chosen else {"ms": 10, "mec": "0.6"}
                    axes.plot(*point(own, probe, task), "o", **{"mfc": "none", "mec": "black", **ring})
            axes.set(xlabel=_label(first[probe]), ylabel=_label(first[task]))
            axes.grid(alpha=0.25)
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.suptitle("Repairs on validation rows. Those with a ring pass the gate.")
        with replacing(path) as temporary:
            figure.savefig(temporary, dpi=130)
