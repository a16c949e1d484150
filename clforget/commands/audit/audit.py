"""`clforget audit`."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from clforget.commands.audit.findings import (
    Audit,
    Finding,
    find,
    find_on_classes,
    find_on_old_index,
    find_per_base_token,
)
from clforget.commands.audit.finite_weights import first_not_finite
from clforget.commands.audit.limits import check_range, limits_for
from clforget.commands.audit.pages import JSON, PAGE, PLOT, default_folder, write_files
from clforget.errors import Diverged, UserError
from clforget.evaluation import inference
from clforget.evaluation.diagnostics.layer_inspector import LayerInspector, LayerValues
from clforget.evaluation.predictor import Predictor
from clforget.evaluation.scoring import Predictions, agreement
from clforget.integrations.external_models.evaluator import Evaluation, Evaluator, audited_scenario
from clforget.integrations.external_models.loading import in_shape_of
from clforget.models.hf.generation import GenerativeModel
from clforget.models.loading.hub_files import trusting
from clforget.models.network import Network
from clforget.plugin_system.registry import Plugin
from clforget.reporting.stats.regressions import changes
from clforget.runner.diagnostics import EXAMPLES_FOR_DAMAGE, geometry_of, shown, spread, totals
from clforget.scenario.default_probe import DRIFT, with_default_probe
from clforget.tasks.metrics.scores import NOTABLE_DRIFT
from clforget.tasks.task import EMBEDDING_HEAD, Task
from clforget.tracking.atomic_io import made
from clforget.tracking.ownership import check_ours, remove_ours
from clforget.utils.device import pick_device

log = logging.getLogger(__name__)

EXAMPLES_SHOWN = 30


def audit(
    scenario: str | Path | Mapping[str, Any] | None = None,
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
        scenario: without one, a generative model is held to its drift from `base`, by default 0.1 nats a token.
        tuned: a hub id or a folder, with a whole model or a PEFT adapter.
        base: the model that it was tuned from; by default the scenario's.
        max_drop: how far a score may fall, where its own `max_drop` does not say. 0.02 is two points of accuracy.
        diagnostics: measure how the layers and the representations moved.
        out: the folder for `audit.json` and `audit.html`, by default `runs/<scenario name>-audit`.
            The other arguments are `run`'s.
    """
    folder = Path(out) if out else default_folder(scenario or DRIFT, overrides, "audit")
    remove_ours(folder, [JSON, PAGE, PLOT])  # an audit that breaks off must leave no earlier verdict behind
    # A limit in points of a task's score is too tight for the drift that the scenario never asked about.
    drift_limit = max(max_drop, NOTABLE_DRIFT) if max_drop is not None and math.isfinite(max_drop) else None
    config = with_default_probe(audited_scenario(scenario, base, overrides, plugins), drift_limit)
    max_drop = NOTABLE_DRIFT if scenario is None and max_drop is None else max_drop
    check_range(config, max_drop)
    check_ours(made(folder), [JSON, PAGE, *[PLOT] * diagnostics])
    chosen_device = pick_device(device)
    with trusting(trust_remote_code):
        evaluation = Evaluation(config, data_root)
        if scenario is None and not isinstance(evaluation.base, GenerativeModel):
            raise UserError(f"{base} writes no text, so an audit needs a scenario that lists its probes or tasks.")
        old, new = evaluation.base_evaluator(chosen_device), evaluation.tuned_evaluator(str(tuned), chosen_device)
    old.match_through(new)
    faults = [
        f"the weight {weight} of {evaluator.model.name} is not finite"
        for evaluator, saved_as in ((old, None), (new, str(tuned)))
        if (weight := first_not_finite(evaluator.model, old.model, saved_as))
    ]
    limits = {} if faults else limits_for(old, new, evaluation.limits, max_drop)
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


def _answers(evaluator: Evaluator, task: Task, faults: list[str]) -> Predictions | None:
    """What goes wrong is added to `faults`."""
    try:
        return evaluator.answers(task)
    except Diverged:
        faults.append(f"the outputs of {evaluator.model.name} on {task.name} are not finite, or have blown up")
        return None


def _findings(
    old: Evaluator,
    new: Evaluator,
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
    cut = sum(
        old.model.was_truncated(a) or new.model.was_truncated(b) for a, b in zip(task.test, same.test, strict=True)
    )
    whole = find(task, role, before, after, limit)
    findings = [replace(whole, cut=cut / max(1, len(task.test)), leaked=len(task.leaked))]
    known, learnt = (evaluator.heads_tasks.get(task.name, {}).keys() for evaluator in (old, new))
    if before and after and task.head == EMBEDDING_HEAD and "ranks" in before:
        base, tuned = Predictor(old.learner, task, task.test), Predictor(new.learner, same, same.test)
        findings.append(find_on_old_index(base, tuned, role, before, limit))
    if limit is None or not before or not after:
        return findings
    if learnt - known:
        findings.append(find_on_classes(task, known, role, before, after, limit))
    return findings + find_per_base_token(task, role, before, after, limit)


def _finite(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}


def _layers(old: Evaluator, new: Evaluator, device: torch.device) -> LayerValues:
    base = old.learner.network.pretrained
    if (backbone := in_shape_of(base, new.learner.network.pretrained)) is None:
        log.warning("the models differ in shape, so their layers are not compared")
        return {}
    moved = Network(base.trained_further(backbone.to(device), None, ""), device, in_place=True).eval()
    read = [probe for probe in old.probes if probe.kind.has_targets] or old.tasks
    inputs = {task.name: spread(task.test, EXAMPLES_FOR_DAMAGE) for task in read if task.test}
    return LayerInspector(base).measure(moved, inputs)


def _geometry(old: Evaluator, new: Evaluator) -> dict[str, float | None]:
    values: dict[str, float | None] = {}
    for task, same in zip(old.scored, new.scored, strict=True):
        if not task.test or not task.kind.has_targets:
            continue
        before = inference.representations(old.learner, task, shown(task)).numpy()
        now = inference.representations(new.learner, same, shown(same)).numpy()
        if before.shape == now.shape:
            values |= geometry_of(task, before, now)
    return values
