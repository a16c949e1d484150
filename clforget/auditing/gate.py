"""`clforget audit`."""

import base64
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.table import Table

from clforget.auditing.findings import Audit, Finding, find
from clforget.auditing.loading import in_shape_of
from clforget.auditing.subject import Examination, Subject
from clforget.errors import UserError
from clforget.evidence.changes import changes
from clforget.models.fetching import trusting
from clforget.models.network import Network
from clforget.registry import Plugin
from clforget.reporting.diagnostic_plots import plot_layers
from clforget.reporting.html import write_page
from clforget.reporting.tables import audit_table
from clforget.reporting.units import MISSING, Units
from clforget.retention import inference
from clforget.retention.damage import LayerInspector, LayerValues
from clforget.retention.scoring import agreement
from clforget.runner.diagnosis import EXAMPLES_FOR_DAMAGE, geometry_of, shown, spread, totals
from clforget.tracking.files import made, safe_name, write_json
from clforget.training.device import pick_device

log = logging.getLogger(__name__)

FORMAT = 1
EXAMPLES_SHOWN = 30


def audit(
    scenario: str | Path | Mapping[str, Any],
    *,
    tuned: str | Path,
    base: str | Path | None = None,
    max_drop: float | None = None,
    diagnostics: bool = True,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Audit:
    """Score both models on the scenario's probes and, with their own heads, on its tasks. Nothing is trained.

    Args:
        tuned: a hub id or a folder, with a whole model or a PEFT adapter.
        base: the model that it was tuned from; by default the scenario's.
        max_drop: how far a score may fall, where its own `max_drop` does not say. 0.02 is two points of accuracy.
        diagnostics: measure how the layers and the representations moved.
        out: the folder for `audit.json` and `audit.html`, by default `runs/<scenario name>-audit`.
            The other arguments are `run`'s.
    """
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise UserError(f"--max-drop is a share such as 0.02, not {max_drop}.")
    chosen_device = pick_device(device)
    with trusting(trust_remote_code):
        examination = Examination(scenario, base, overrides, data_root, plugins)
        tuned_model = examination.load_tuned(tuned)
    name = examination.config.name
    folder = made(Path(out) if out else Path("runs", f"{safe_name(name)}-audit"))
    old, new = examination.subject(examination.base, chosen_device), examination.subject(tuned_model, chosen_device)
    findings, changed, values = [], [], {}
    for task, same in zip(old.scored, new.scored, strict=True):
        before, after, own_limit = old.answers(task), new.answers(same), examination.limits[task.name]
        role = "probe" if task in old.probes else "task"
        findings.append(find(task, role, before, after, max_drop if own_limit is None else own_limit))
        if before and after:
            changed.append(changes(task, before, after, EXAMPLES_SHOWN))
        if diagnostics:
            values[f"agreement/{task.name}"] = agreement(task, before, after)
    _check_limits(findings)
    layers: LayerValues = {}
    if diagnostics:
        layers = _layers(old, new, chosen_device)
        values = totals(layers) | values | _geometry(old, new)
    measured = {key: value for key, value in values.items() if value is not None}
    found = Audit(name, examination.base.name, str(tuned), findings, measured, layers, folder)
    _write(found, changed)
    return found


def findings_table(found: Audit) -> Table:
    rows = []
    for finding in found.findings:
        units = units_of(finding)
        scores = [units.number(finding.base), units.number(finding.tuned), units.interval(finding.change, signed=True)]
        counts = [str(len(ids)) if finding.change else MISSING for ids in (finding.worse, finding.better)]
        metric = finding.metric + " (%)" * units.percent
        rows.append([finding.name, finding.role, metric, *scores, *counts, limit_of(finding)])
    return audit_table(f"{found.tuned} against {found.base}", rows)


def limit_of(finding: Finding) -> str:
    if finding.limit is None or not finding.checked:
        return MISSING
    return f"{100 * finding.limit:g}% of it" if finding.relative else f"{100 * finding.limit:.1f}"


def units_of(finding: Finding) -> Units:
    return Units(percent=not finding.relative)


def _check_limits(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.base is None and finding.tuned is None:
            log.warning("%s: neither model has a head with its labels. As a probe, it would get one", finding.name)
        if finding.limit is not None and not finding.checked:
            log.warning("%s: the base model has no score, so the limit is not checked there", finding.name)
        if finding.checked and not finding.relative and (finding.limit or 0) >= 1:
            log.warning("%s: a limit of %g lets any drop pass. Two points are 0.02", finding.name, finding.limit)
    if any(finding.limit is not None for finding in findings) and not any(finding.checked for finding in findings):
        raise UserError("the base model has no score on anything that has a limit, so nothing could fail. Add a probe.")


def _layers(old: Subject, new: Subject, device: torch.device) -> LayerValues:
    base = old.learner.network.pretrained
    if (backbone := in_shape_of(base, new.learner.network.pretrained)) is None:
        log.warning("the models differ in shape, so their layers are not compared")
        return {}
    moved = Network(base.trained_further(backbone.to(device), None, ""), device, in_place=True).eval()
    inputs = {task.name: spread(task.test, EXAMPLES_FOR_DAMAGE) for task in old.probes or old.scored}
    return LayerInspector(base).measure(moved, inputs)


def _geometry(old: Subject, new: Subject) -> dict[str, float | None]:
    values: dict[str, float | None] = {}
    for task, same in zip(old.scored, new.scored, strict=True):
        before = inference.representations(old.learner, task, shown(task)).numpy()
        now = inference.representations(new.learner, same, shown(same)).numpy()
        if before.shape == now.shape:
            values |= geometry_of(task, before, now)
    return values


def _write(found: Audit, changed: list[dict[str, Any]]) -> None:
    content = {key: value for key, value in asdict(found).items() if key != "folder"}
    for row, finding in zip(content["findings"], found.findings, strict=True):
        row["breached"] = finding.breached
    write_json(found.folder / "audit.json", FORMAT, {"passed": found.passed, **content}, indent=1)
    plot = None
    if found.layers:
        panels = {quantity: {found.tuned: by_layer} for quantity, by_layer in found.layers.items()}
        plot = base64.b64encode(plot_layers(panels, "Layers", found.folder / "layers.png", []).read_bytes()).decode()
    page = found.folder / "audit.html"
    write_page(page, audit=found, changes=changed, plot=plot, units_of=units_of, limit_of=limit_of)
