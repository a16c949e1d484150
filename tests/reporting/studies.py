"""Results from predictions that a test writes down, so that every number in them can be worked out by hand."""

import csv
import io
from html import unescape
from pathlib import Path
from types import SimpleNamespace

from rich.console import Console

import clforget
from clforget.evaluation.scoring import score
from clforget.kinds import KINDS
from clforget.reporting.recommendation import decide
from clforget.reporting.stats.evidence_file import FORMAT
from clforget.reporting.stats.summaries import evidence_of, summarise_run
from clforget.reporting.terminal import results_tables
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.metrics.scores import METRICS
from clforget.tasks.task import Task
from clforget.tracking.atomic_io import safe_name, write_checked
from clforget.tracking.results import Results, RunResult


def task(name, targets, metric="accuracy", head=None):
    has_labels = METRICS[metric].form == "label"
    kind = KINDS["text-classification" if has_labels else "text-regression"]
    made = Task(name, kind, head or name, tuple(sorted(set(targets))) if has_labels else (), metrics=(METRICS[metric],))
    ids = [f"test:{row}" for row in range(len(targets))]
    made.test, made.originals = made.examples(targets, targets, ids), [f"text of {name}"] * len(targets)
    made.test_inputs = {id_: f"{name} {id_}" for id_ in ids}
    return made


def predictions(task, value):
    """`value` is how many rows are right, or every row's error, or the log of the perplexity, or the predictions."""
    targets, form = [example.target for example in task.test], task.metrics[0].form
    if value is None or isinstance(value, dict):
        return value
    if form == "label":
        return {form: targets[:value] + ["wrong"] * (len(targets) - value)}
    return {form: [t + value if form == "number" else {"nll": value, "tokens": 1} for t in targets]}


def run_of(strategy, tasks, probes, values, seed=0, order="default"):
    """`values` has each task's and then each probe's, for `predictions`, after each number of tasks."""
    sequence, key = TaskSequence(tasks, probes), safe_name(f"{strategy}-{seed}-{order}")
    series = {t: [predictions(t, value) for value in own] for t, own in zip(sequence.scored, values, strict=True)}
    run = RunResult(strategy, seed, [t.name for t in tasks], order, {}, "cpu", "float32", key=key, mlflow_run_id="none")
    for t, own in series.items():
        run.scores[t.name] = [score(t, t.test, answers)[t.metrics[0].name] for answers in own]
        run.scores_by_metric[t.name] = {t.metrics[0].name: run.scores[t.name]}
    summarise_run(run, sequence, series)
    run.evidence = f"evidence/{key}.json"
    write_checked(Path("out", run.evidence), FORMAT, evidence_of(run, sequence, series))
    return run


def results_of(tasks, probes, runs, **fields):
    """`runs` may be a dict of each strategy's values."""
    if isinstance(runs, dict):
        runs = [run_of(strategy, tasks, probes, values) for strategy, values in runs.items()]
    scores = {t.name: t.metrics[0].name for t in [*tasks, *probes]}
    scales, names = {name: METRICS[name].scale for name in scores.values()}, list(scores)
    return Results("s", "m", names[: len(tasks)], names[len(tasks) :], scores, scales, runs, Path("out"), **fields)


def winner(results):
    return decide(results, clforget.compare(results)).strategy


def printed(tables):
    console = Console(file=io.StringIO(), width=400)
    for table in tables:
        console.print(table)
    return " ".join(console.file.getvalue().split())


def shown(results, **options):
    """All that a user is shown."""
    page = unescape(clforget.report(results, **options).read_text())
    latex, table = ((results.folder / name).read_text() for name in ("table.tex", "table.csv"))
    terminal, rows = printed(results_tables(results)), {r["strategy"]: r for r in csv.DictReader(io.StringIO(table))}
    return SimpleNamespace(page=page, terminal=terminal, latex=latex, rows=rows, all=[page, terminal, latex, table])
