"""An audit as a table for the terminal, and as the files in its folder."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from clforget.commands.audit.findings import Audit, Finding
from clforget.data.readers.encoding import read_text
from clforget.errors import UserError, printable
from clforget.reporting.formatting import MISSING, ScoreFormat
from clforget.reporting.html import write_page
from clforget.reporting.plots.diagnostics import plot_layers
from clforget.scenario.bundled import bundled
from clforget.scenario.loader import LARGEST_FILE, parse_yaml
from clforget.tasks.metrics.scores import KL
from clforget.tracking.atomic_io import safe_name, write_json
from clforget.tracking.ownership import writing_ours

FORMAT = 2
JSON, PAGE, PLOT = "audit.json", "audit.html", "layers.png"


def default_folder(scenario: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None, command: str) -> Path:
    """By the scenario's name, which is read here without the rest, since that may be refused."""
    keys, name = scenario, "scenario"
    if not isinstance(scenario, Mapping):
        file = Path(scenario).expanduser()
        file = file if file.is_file() else bundled().get(str(scenario), file)
        name = file.stem
        with suppress(UserError, OSError):
            keys = parse_yaml(read_text(file)) if file.stat().st_size <= LARGEST_FILE else {}
    written = {**(keys if isinstance(keys, Mapping) else {}), **(overrides or {})}
    return Path("runs", f"{safe_name(str(written.get('name') or name).strip())}-{command}")


def write_files(found: Audit, changed: list[dict[str, Any]]) -> None:
    content = {key: value for key, value in asdict(found).items() if key != "folder"}
    for row, finding in zip(content["findings"], found.findings, strict=True):
        row["breached"] = finding.breached
    with writing_ours(found.folder, [JSON, PAGE, *[PLOT] * bool(found.layers)]):
        plot = None
        if found.layers:
            panels = {quantity: {found.tuned: by_layer} for quantity, by_layer in found.layers.items()}
            plot = base64.b64encode(plot_layers(panels, "Layers", found.folder / PLOT, []).read_bytes()).decode()
        write_page(found.folder / PAGE, audit=found, changes=changed, plot=plot, units_of=units_of, limit_of=_limit)
        write_json(found.folder / JSON, FORMAT, {"passed": found.passed, **content}, indent=1)


def findings_table(found: Audit) -> Table:
    title = Text(printable(f"{found.tuned} against {found.base}"), "bold")
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    table.pad_edge, table.collapse_padding = False, True
    for heading in ("name", "role", "score"):
        table.add_column(heading, overflow="fold")
    for heading in ("base", "tuned", "change", "worse", "better", "may drop by", "cut", "left out"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.caption = (
        "± is a 95% interval over the test examples; worse and better count examples; "
        "cut is the share of texts that lost tokens; left out are test rows that are training rows too"
    )
    for finding in found.findings:
        units = units_of(finding)
        names = [finding.name, finding.role, finding.metric + " (%)" * units.percent]
        scores = [units.number(finding.base), units.number(finding.tuned), units.interval(finding.change, signed=True)]
        counts = [MISSING if finding.drop is None else str(len(ids)) for ids in (finding.worse, finding.better)]
        cells = [*names, *scores, *counts, _limit(finding), f"{finding.cut:.1%}", str(finding.leaked)]
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table


def _limit(finding: Finding) -> str:
    if finding.limit is None:
        return MISSING
    return f"{100 * finding.limit:g}% of it" if finding.relative else units_of(finding).number(finding.limit)


def units_of(finding: Finding) -> ScoreFormat:
    return ScoreFormat(percent=not finding.relative and finding.metric != KL)
