"""`clforget audit`."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from clforget.auditing.findings import Audit, Finding, find, find_on_classes, find_per_base_token
from clforget.auditing.limits import check_range, limits_for
from clforget.auditing.loading import in_shape_of
from clforget.auditing.pages import JSON, PAGE, PLOT, default_folder, remove_earlier, write_files
from clforget.auditing.subject import Examination, Subject, audited_scenario
from clforget.auditing.weights import first_not_finite
from clforget.errors import Diverged
from clforget.evidence.changes import changes
from clforget.models.fetching import trusting
from clforget.models.network import Network
from clforget.registry import Plugin
from clforget.retention import inference
from clforget.retention.damage import LayerInspector, LayerValues
from clforget.retention.scoring import Predictions, agreement
from clforget.runner.diagnosis import EXAMPLES_FOR_DAMAGE, geometry_of, shown, spread, totals
from clforget.tasks.task import Task
from clforget.tracking.files import made
from clforget.tracking.ownership import check_ours
from clforget.training.device import pick_device

log = logging.getLogger(__name__)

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
    folder = Path(out) if out else default_folder(scenario, overrides)
    remove_earlier(folder)
    config = audited_scenario(scenario, base, overrides, plugins)
    check_range(config, max_drop)
    check_ours(made(folder), [JSON, PAGE, *[PLOT] * diagnostics])
    chosen_device = pick_device(device)
    with trusting(trust_remote_code):
        examination = Examination(config, data_root)
        old, new = examination.base_subject(chosen_device), examination.tuned_subject(str(tuned), chosen_device)
    old.match_through(new)
    faults = [
        f"the weight {weight} of {subject.model.name} is not finite"
        for subject, saved_as in ((old, None), (new, str(tuned)))
        if (weight := first_not_finite(subject.model, old.model, saved_as))
    ]
    limits = {} if faults else limits_for(old, new, examination.limits, max_drop)
    findings, changed, values = [], [], {}
    for task, same in zip(old.scored, new.scored, strict=True):
        before, after = _answers(old, task, faults), _answers(new, same, faults)
        findings += _findings(old, new, task, same, before, after, limits.get(task.name))
        if before and after:
            changed.append(changes(task, before, after, 0 if config.examples == "none" else EXAMPLES_SHOWN))
        if diagnostics:
            values[f"agreement/{task.name}"] = agreement(task, before, after)
    layers: LayerValues = {}
    if diagnostics and not faults:
        layers = {quantity: _finite(by_layer) for quantity, by_layer in _layers(old, new, chosen_device).items()}
        values = totals(layers) | values | _geometry(old, new)
    found = Audit(config.name, old.model.name, str(tuned), findings, _finite(values), layers, folder, faults)
    write_files(found, changed)
    return found


def _answers(subject: Subject, task: Task, faults: list[str]) -> Predictions | None:
    """What goes wrong is added to `faults`."""
    try:
        return subject.answers(task)
    except Diverged:
        faults.append(f"the outputs of {subject.model.name} on {task.name} are not finite, or have blown up")
        return None


def _findings(
    old: Subject,
    new: Subject,
    task: Task,
    same: Task,
    before: Predictions | None,
    after: Predictions | None,
    limit: float | None,
) -> list[Finding]:
    """`task` and `same` are one task, in each model's tokens."""
    role = "probe" if task in old.probes else "task"
    if task.test and not (old.can_score(task) or new.can_score(same)):
        log.warning("%s: neither head has its labels. Map them with the key labels, or make it a probe", task.name)
    cut = sum(old.model.was_cut(a) or new.model.was_cut(b) for a, b in zip(task.test, same.test, strict=True))
    whole = find(task, role, before, after, limit)
    findings = [replace(whole, cut=cut / max(1, len(task.test)), leaked=len(task.leaked))]
    known, learnt = (subject.heads_tasks.get(task.name, {}).keys() for subject in (old, new))
    if limit is None or not before or not after:
        return findings
    if learnt - known:
        findings.append(find_on_classes(task, known, role, before, after, limit))
    return findings + find_per_base_token(task, role, before, after, limit)


def _finite(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}


def _layers(old: Subject, new: Subject, device: torch.device) -> LayerValues:
    base = old.learner.network.pretrained
    if (backbone := in_shape_of(base, new.learner.network.pretrained)) is None:
        log.warning("the models differ in shape, so their layers are not compared")
        return {}
    moved = Network(base.trained_further(backbone.to(device), None, ""), device, in_place=True).eval()
    inputs = {task.name: spread(task.test, EXAMPLES_FOR_DAMAGE) for task in old.probes or old.scored if task.test}
    return LayerInspector(base).measure(moved, inputs)


def _geometry(old: Subject, new: Subject) -> dict[str, float | None]:
    values: dict[str, float | None] = {}
    for task, same in zip(old.scored, new.scored, strict=True):
        if not task.test:
            continue
        before = inference.representations(old.learner, task, shown(task)).numpy()
        now = inference.representations(new.learner, same, shown(same)).numpy()
        if before.shape == now.shape:
            values |= geometry_of(task, before, now)
    return values
