"""`clforget repair`."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from clforget import __version__
from clforget.commands.audit.limits import check_range
from clforget.commands.audit.pages import default_folder
from clforget.commands.export.destination import Destination, seal
from clforget.commands.repair.distillation import distilled
from clforget.commands.repair.gate import Gate, limits_of
from clforget.commands.repair.outcome import Repair, best
from clforget.commands.repair.pages import JSON, PLOT, model_card, write_files
from clforget.commands.repair.save import save
from clforget.commands.repair.weights import FineTune, Method
from clforget.errors import UserError, first_line
from clforget.integrations.external_models.evaluator import Evaluation, Evaluator, audited_scenario
from clforget.models.loading.hub_files import trusting
from clforget.models.network import Network
from clforget.plugin_system.registry import Plugin
from clforget.scenario.default_probe import with_default_probe
from clforget.scenario.schema import RepairScenario
from clforget.tracking.atomic_io import made, write_text
from clforget.tracking.ownership import check_ours, remove_ours
from clforget.utils.device import pick_device
from clforget.utils.hashing import digest
from clforget.utils.rng import CPU

log = logging.getLogger(__name__)


def repair(
    scenario: str | Path | Mapping[str, Any],
    *,
    tuned: str | Path,
    to: str | Path,
    base: str | Path | None = None,
    max_drop: float | None = None,
    max_task_drop: float = 0.05,
    out: str | Path | None = None,
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Repair:
    """Try repairs of a finished fine-tune on validation rows, and write the best that passes the gate, if any does.

    Args:
        scenario: its tasks are what the model was tuned on, and its probes are what it must keep.
        to: a new or empty folder, for the repaired model.
        max_drop: how far a probe may fall from the base model. By default 0.02, and for drift 0.1 nats a token.
        max_task_drop: how far a task may fall from the tuned model.
        out: the folder for `repair.json` and `repair.png`, by default `runs/<scenario name>-repair`.
        overwrite: replace an earlier export or repair in `to`.
            The other arguments are `audit`'s.
    """
    folder, to = Path(out) if out else default_folder(scenario, overrides, "repair"), Path(to)
    remove_ours(folder, [JSON, PLOT])
    config = with_default_probe(audited_scenario(scenario, base, overrides, plugins, RepairScenario))
    if not config.probes:
        raise UserError("a repair needs probes, which say what the model must keep. List some in the scenario.")
    check_range(config.model_copy(update={"tasks": []}), max_drop)
    if not 0 <= max_task_drop < 1:
        raise UserError(f"--max-task-drop is a share such as 0.05, not {max_task_drop}.")
    if to.resolve() in (Path(tuned).resolve(), Path(config.model_source).resolve(), folder.resolve()):
        raise UserError(f"{to} holds a model that the repair starts from, or its results. Choose another --to.")
    check_ours(made(folder), [JSON, PLOT])
    chosen_device = pick_device(device)
    with trusting(trust_remote_code):
        evaluation = Evaluation(config, data_root)
        old, new = evaluation.base_evaluator(chosen_device), evaluation.tuned_evaluator(str(tuned), chosen_device)
        old.match_through(new)
        limits = limits_of(old, new, evaluation.limits, max_drop, max_task_drop)
        identity = digest("repair", old.model.fingerprint, new.model.fingerprint, limits)
        destination = Destination(to, identity, overwrite=overwrite)
        fine_tune = FineTune(old.model, new.model, with_head=any(p.name in new.heads_tasks for p in new.probes))
        validation, test = (Gate(old, new, limits, split) for split in ("validation", "test"))
        as_tuned = test.judge(new, "as tuned")
        del old  # its weights, on a GPU
        methods, candidates = {}, []
        for method in _methods(fine_tune, new):
            fine_tune.apply(method, new.learner.network)
            candidates.append(validation.judge(new, method.family, method.setting))
            methods[candidates[-1].name] = method
        found = Repair(config.name, evaluation.base.name, str(tuned), candidates, folder)
        if chosen := best(candidates):
            with destination.staging() as staged:
                fine_tune.apply(methods[chosen.name], repaired := Network(new.model, CPU))
                auto_class = save(repaired, new.tasks, evaluation, staged)
                del new, repaired
                reloaded = test.judge(
                    evaluation.tuned_evaluator(str(staged), chosen_device), chosen.family, chosen.setting
                )
                found = replace(found, chosen=chosen.name, model=to, tested=[as_tuned, reloaded])
                write_text(staged / "README.md", model_card(found, auto_class))
                seal(
                    staged,
                    {"clforget": __version__, "identity": identity, "repair": chosen.name, "auto_class": auto_class},
                )
                with destination.taking(staged):
                    pass
    write_files(found)
    return found


def _methods(fine_tune: FineTune, tuned: Evaluator) -> Iterator[Method]:
    yield from fine_tune.methods(tuned.learner.run.device)
    try:
        weights = distilled(tuned)
    except (UserError, torch.OutOfMemoryError) as error:  # the other repairs still stand
        log.warning("distillation is left out: %s", first_line(error))
        return
    if weights:
        yield fine_tune.towards(weights, "distillation")
