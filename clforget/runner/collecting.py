"""Making a command's runs, and gathering them into `results.json` and the plots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from clforget import team
from clforget.errors import RunsFailed
from clforget.reporting.html import write_page
from clforget.reporting.plot import plot_retention
from clforget.runner.failures import Failure, summary
from clforget.runner.records import asking_of
from clforget.runner.sequence import SequenceRun
from clforget.runner.study import Plan, Study
from clforget.tracking.checkpoints import Checkpoint
from clforget.tracking.results import Results, RunResult

if TYPE_CHECKING:  # a worker imports this module, and needs no MLflow
    from clforget.tracking.courier import Courier

PLOT = "retention.png"
SAMPLES = "samples.html"


class Finished(NamedTuple):
    result: RunResult
    #: What the run adds to the fields of `Results` that describe the tasks.
    about: dict[str, dict[str, Any]]
    untouched: Checkpoint


def make_run(study: Study, plan: Plan) -> Finished:
    sequence, setting = study.sequence(plan), replace(study.setting, diagnosis=study.diagnosis(plan.order))
    inherited = [link.key for link in plan.start.checkpoint.chain()] if plan.start else []
    run = SequenceRun(setting, sequence, plan.order, plan.recipe, plan.seed, inherited)
    run.execute(plan.name)
    about: dict[str, dict[str, Any]] = {
        "tasks": dict.fromkeys(task.name for task in sequence.tasks),
        "probes": dict.fromkeys(probe.name for probe in sequence.probes),
        "score_metrics": {task.name: task.metrics[0].name for task in sequence.scored},
        "scales": {metric.name: metric.scale for task in sequence.scored for metric in task.metrics},
        "asking": {task.name: asking for task in sequence.tasks if (asking := asking_of(setting.model, task))},
    }
    return Finished(run.with_records(), about, run.checkpoint(0))


def run_all(study: Study, plans: Sequence[Plan], courier: Courier) -> Results:
    """`results.json` is rewritten as each run ends, so an interrupted command leaves those that finished."""
    setting = study.setting
    # The list of the runs that this command goes on from must last until all of them have gone on.
    in_place = any(plan.start and plan.start.checkpoint.out.samefile(setting.out) for plan in plans)
    needed = len(plans) if in_place else 1
    outcomes: dict[int, Finished | Failure] = {}
    for number, outcome in study.each(make_run, plans):
        outcomes[number] = outcome
        if isinstance(outcome, Failure):
            setting.reporter.failed(outcome.name, outcome.cause)
        elif study.workers:
            ends = {name: series[-1] for name, series in outcome.result.scores.items()}
            setting.reporter.scored(plans[number].name, ends, found_done=not outcome.result.trained_tasks)
        results = _gathered(study, plans, outcomes, courier)
        if team.leads() and needed <= len(results.runs) and len(outcomes) < len(plans):
            results.save()
    if len(results.runs) >= needed:
        untouched = next(outcome.untouched for outcome in outcomes.values() if isinstance(outcome, Finished))
        results = team.agreed(lambda: _finish(study, results, untouched, courier))
    if failures := [outcome for _, outcome in sorted(outcomes.items()) if isinstance(outcome, Failure)]:
        by_mistake = all(failure.by_mistake for failure in failures)
        raise RunsFailed(summary(failures, len(plans)), results, by_mistake=by_mistake)
    return results


def _gathered(
    study: Study, plans: Sequence[Plan], outcomes: Mapping[int, Finished | Failure], courier: Courier
) -> Results:
    """In the order of the plans, whatever that of their ends."""
    setting = study.setting
    results = Results(study.name, setting.model.name, [], [], {}, {}, [], setting.out, study.source, study.known.files)
    results.planned_runs = len(plans)
    for number, outcome in sorted(outcomes.items()):
        if isinstance(outcome, Failure):
            plan = plans[number]
            about = {"strategy": plan.recipe.text, "seed": plan.seed, "order_name": plan.order, "cause": outcome.cause}
            results.failed.append(about)
            continue
        results.runs.append(run := outcome.result)
        run.mlflow_run_id = run.mlflow_run_id or courier.store.run_id(run.key)
        for name, entries in outcome.about.items():
            known = getattr(results, name)
            setattr(results, name, known | entries if isinstance(known, dict) else [*dict.fromkeys([*known, *entries])])
    return results


def _finish(study: Study, results: Results, untouched: Checkpoint, courier: Courier) -> Results:
    out, outbox = results.folder, study.setting.outbox
    results.save()
    orders = list(dict.fromkeys(run.order_name for run in results.runs))
    for order in orders:
        if diagnosis := study.diagnosis(order):
            runs = [run for run in results.runs if run.order_name == order]
            plotted = [run for run in runs if run.seed == runs[0].seed]
            plots = list(diagnosis.plot(untouched, plotted, out, order * (len(orders) > 1)))
            results.plots += [plot.relative_to(out).as_posix() for plot in plots]
            outbox.attach([run.key for run in runs], plots)
    files: list[Path] = [plot_retention(results, out / PLOT)]
    if any(run.samples for run in results.runs):
        files.append(write_page(out / SAMPLES, results=results))
    delivered = courier.drain()
    for run in results.runs:  # until then, a link may be to an earlier command's run
        run.mlflow_run_id = courier.store.run_id(run.key) if delivered else ""
    outbox.attach([run.key for run in results.runs], [results.save(), *files])
    return results
