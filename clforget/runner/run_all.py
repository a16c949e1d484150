"""Making a command's runs, and gathering them into `results.json` and the plots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from clforget.errors import RunsFailed
from clforget.reporting.html import write_page
from clforget.reporting.plots.retention import plot_retention
from clforget.runner.artifacts import asking_of, describe_data
from clforget.runner.failures import Failure, summary
from clforget.runner.history import ONLY_FAILED, History
from clforget.runner.resume_from import restore_scores
from clforget.runner.single_run import SequenceRun
from clforget.runner.study import Plan, Study
from clforget.tracking.folder import keep_defaults
from clforget.tracking.ownership import check_ours, remove_ours, writing_ours
from clforget.tracking.results import PLOT, REPORT, Results, RunResult
from clforget.utils import distributed

if TYPE_CHECKING:  # a worker imports this module, and needs no MLflow
    from clforget.tracking.mlflow.uploader import MlflowUploader

SAMPLES = "samples.html"
DESCRIBED = ("tasks", "probes", "score_metrics", "scales", "asking", "data")


class Finished(NamedTuple):
    result: RunResult
    #: What the run adds to the fields of `Results` that describe the tasks.
    about: dict[str, dict[str, Any]]


def make_run(study: Study, plan: Plan) -> Finished:
    sequence = study.sequence(plan)
    inherited = [link.key for link in plan.start.checkpoint.chain()] if plan.start else []
    run = SequenceRun(study, sequence, plan.order, plan.spec, plan.seed, inherited, study.diagnosis(plan.order))
    run.execute(plan.name)
    about: dict[str, dict[str, Any]] = {
        "tasks": dict.fromkeys(task.name for task in sequence.tasks),
        "probes": dict.fromkeys(probe.name for probe in sequence.probes),
        "score_metrics": {task.name: task.metrics[0].name for task in sequence.scored},
        "scales": {metric.name: metric.scale for task in sequence.scored for metric in task.metrics},
        "asking": {task.name: asking for task in sequence.tasks if (asking := asking_of(study.model, task))},
        "data": {task.name: describe_data(study.model, task) for task in sequence.scored},
    }
    result = run.with_records()
    if plan.start:
        restore_scores(result, sequence, plan.start)
    return Finished(result, about)


def run_all(study: Study, asked: Sequence[Plan], history: History, uploader: MlflowUploader) -> Results:
    """The runs that were asked for. `results.json` has the scenario's earlier ones too.

    It is rewritten as each run ends, so an interrupted command leaves those that finished.
    """
    history.sort_out(asked)
    plans = [*history.finished, *asked]
    if study.examples != "none" and any("text" in task.forms for task in study.sequence(asked[0]).scored):
        distributed.run_on_main(lambda: check_ours(study.out, [SAMPLES]))
    # The list of the runs that this command resumes from must last until all of them have resumed.
    in_place = any(plan.start and plan.start.checkpoint.out.samefile(study.out) for plan in asked)
    needed = len(asked) if in_place else 1
    outcomes: dict[int, Finished | Failure] = {}
    for number, outcome in study.each(make_run, plans):
        outcomes[number] = outcome
        if isinstance(outcome, Failure):
            study.reporter.failed(outcome.name, outcome.cause)
        elif study.workers:
            run, about = outcome.result, outcome.about
            scales = {name: about["scales"][metric] for name, metric in about["score_metrics"].items()}
            study.reporter.scored(plans[number].name, run.scores, scales, found_done=not run.trained_tasks)
        results = _gathered(study, plans, outcomes, history, uploader)
        if (
            distributed.is_main_process()
            and needed <= len(_asked_for(results, asked).runs)
            and len(outcomes) < len(plans)
        ):
            _save(study, results, history)
    if len(_asked_for(results, asked).runs) >= needed or (results.runs and not in_place):
        results = distributed.run_on_main(lambda: _finish(study, results, history, uploader))
    elif not results.runs:
        distributed.run_on_main(replace(results, file=ONLY_FAILED).save)
    results = _asked_for(results, asked)
    if failures := [outcome for _, outcome in sorted(outcomes.items()) if isinstance(outcome, Failure)]:
        is_user_error = all(failure.is_user_error for failure in failures)
        raise RunsFailed(summary(failures, len(asked)), results, is_user_error=is_user_error)
    return results


def _asked_for(results: Results, asked: Sequence[Plan]) -> Results:
    """With all failures of their strategies, which count against them."""
    places = {(plan.spec.text, plan.seed, plan.order): place for place, plan in enumerate(asked)}
    runs = {places.get((run.strategy, run.seed, run.order_name)): run for run in results.runs}
    failed = [own for own in results.failed if any(own["strategy"] == plan.spec.text for plan in asked)]
    planned = len(places.keys() | {(own["strategy"], own["seed"], own["order_name"]) for own in failed})
    return replace(results, runs=[runs[n] for n in range(len(asked)) if n in runs], failed=failed, planned_runs=planned)


def _gathered(
    study: Study,
    plans: Sequence[Plan],
    outcomes: Mapping[int, Finished | Failure],
    history: History,
    uploader: MlflowUploader,
) -> Results:
    """In the order of the plans, whatever that of their ends."""
    results = Results(study.name, study.model.name, [], [], {}, {}, [], study.out, study.source, study.registry.files)
    results.examples, results.seeded_model, results.identity = study.examples, study.seeded_model, history.identity
    results.planned_runs, results.failed = len(plans) + len(history.carried) + len(history.failed), [*history.failed]
    for number, outcome in sorted(outcomes.items()):
        plan, scenario_key = plans[number], history.scenario_key(plans[number].order)
        if isinstance(outcome, Failure):
            about = {"strategy": plan.spec.text, "seed": plan.seed, "order_name": plan.order}
            results.failed.append(about | {"cause": outcome.redacted or outcome.cause, "scenario_key": scenario_key})
            continue
        results.runs.append(run := outcome.result)
        run.mlflow_run_id, run.scenario_key = run.mlflow_run_id or uploader.store.run_id(run.key), scenario_key
        _describe(results, outcome.about)
    for run, earlier in history.carried:
        results.runs.append(run if study.examples != "none" else replace(run, samples={}))
        if not results.tasks:  # no run has been scored
            _describe(results, {name: getattr(earlier, name) for name in DESCRIBED})
        results.plugin_files = earlier.plugin_files | results.plugin_files
    results.runs = history.in_order(results.runs)
    return results


def _describe(results: Results, about: Mapping[str, dict[str, Any]]) -> None:
    for name, entries in about.items():
        known = getattr(results, name)
        if name == "data":  # a strategy may have its own max_length, and the worst share is the one to know
            entries = {task: max(known.get(task, own), own, key=_most_cut) for task, own in entries.items()}
        setattr(results, name, known | entries if isinstance(known, dict) else [*dict.fromkeys([*known, *entries])])


def _most_cut(data: Mapping[str, Any]) -> float:
    return max(data["cut"].values(), default=0.0)


def _save(study: Study, results: Results, history: History) -> None:
    if not history.lists_the_same(results) and remove_ours(results.folder, REPORT):
        study.reporter.note("The report no longer fits the runs, and was removed. clforget report writes a new one.")
    history.set_aside()
    keep_defaults(results.folder, study.defaults)
    results.save()


def _finish(study: Study, results: Results, history: History, uploader: MlflowUploader) -> Results:
    out, outbox, shared = results.folder, study.outbox, results.examples == "mlflow"
    _save(study, results, history)
    history.tidy(results)
    measured = [run for run in results.runs if all(run.key != carried.key for carried, _ in history.carried)]
    orders = list(dict.fromkeys(run.order_name for run in measured))
    for order in orders if study.diagnostics else ():
        runs = [run for run in measured if run.order_name == order]
        seeded = study.for_seed(runs[0].seed)
        diagnosis = seeded.diagnosis(order)
        assert diagnosis is not None
        plotted = [run for run in runs if run.seed == runs[0].seed]
        prefix, strategies = order * (len(orders) > 1), [run.strategy for run in results.runs]
        plots = list(diagnosis.plot(seeded.base_checkpoint(), plotted, out, prefix, strategies))
        results.plots += [plot.relative_to(out).as_posix() for plot in plots]
        outbox.attach([run.key for run in runs], plots)
    with writing_ours(out, [PLOT]):
        files: list[Path] = [plot_retention(results, out / PLOT)]
    remove_ours(out, [SAMPLES])
    if any(run.samples for run in results.runs):
        with writing_ours(out, [SAMPLES]):
            files.append(write_page(out / SAMPLES, results=results))
    delivered = uploader.drain()
    for run in results.runs:  # until then, a link may be to an earlier command's run
        run.mlflow_run_id = uploader.store.run_id(run.key) if delivered else ""
    outbox.attach([run.key for run in results.runs], [results.save(), *files], examples=shared)
    return results
