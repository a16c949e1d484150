"""A scenario's runs as one recorded result, with only the fields that tables read."""

import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from record import SEEDS, Record

import clforget
from clforget.tracking.results import Results, RunResult

OF_RESULTS = ("scenario", "model", "tasks", "probes", "score_metrics", "scales")
OF_RUN = (
    *("strategy", "seed", "order", "order_name", "device", "precision", "trainable_parameters", "train_seconds"),
    *("scores", "scores_by_metric", "validation_scores", "metrics", "diagnostics"),
)
WORKERS = torch.cuda.device_count() or 2
SCENARIOS = Path(__file__).with_name("scenarios")


def study(
    record: Record, key: str, scenario: str | Path | Callable[[], Any], seeds: Sequence[int] = SEEDS, **options: Any
) -> Results:
    """`options` go to `clforget.run`. A function makes the scenario only if it has to run."""

    def measure() -> dict[str, Any]:
        # Not a temporary folder, so that a study which is stopped resumes.
        out = Path("runs", "figures", record.name, key)
        made = scenario() if callable(scenario) else scenario
        results = clforget.run(made, seeds=seeds, out=out, workers=WORKERS, quiet=True, **options)
        shutil.rmtree(out)
        return kept(results)

    return restored(record(key, measure))


def tuned(
    record: Record, key: str, scenario: str | Callable[[], Any], strategies: Sequence[str], **options: Any
) -> list[RunResult]:
    """Every seed's run of the strategy that does best on validation rows with the first seed."""
    trials = study(record, "rates", scenario, SEEDS[:1], strategies=strategies, **options).runs
    best = max(trials, key=lambda run: run.metrics["validation_average"] or 0)
    return [best, *study(record, key, scenario, SEEDS[1:], strategies=best.strategy, **options).runs]


def kept(results: Results) -> dict[str, Any]:
    runs = [{name: getattr(run, name) for name in OF_RUN} for run in results.runs]
    return {name: getattr(results, name) for name in OF_RESULTS} | {"runs": runs}


def restored(found: dict[str, Any]) -> Results:
    runs = [RunResult(**run, options={}) for run in found["runs"]]
    return Results(**{name: found[name] for name in OF_RESULTS}, runs=runs, folder=Path())


def by_strategy(results: Results) -> dict[str, list[RunResult]]:
    texts = dict.fromkeys(run.strategy for run in results.runs)
    return {text: [run for run in results.runs if run.strategy == text] for text in texts}


def metric(runs: Sequence[RunResult], name: str) -> list[float]:
    return known([run.metrics[name] for run in runs])


def score(runs: Sequence[RunResult], task: str, after: int = -1) -> list[float]:
    """Each run's score on a task or probe, after that many tasks."""
    return known([run.scores[task][after] for run in runs])


def diagnostic(runs: Sequence[RunResult], name: str) -> list[float]:
    return known([run.diagnostics[name][-1] for run in runs])


def known(values: Sequence[float | None]) -> list[float]:
    if None in values:
        raise ValueError("a run lacks a figure that its table needs")
    return [value for value in values if value is not None]


def change(runs: Sequence[RunResult], probe: str, after: int = -1) -> list[float]:
    """How far a probe moved from the base model's score. Damage is negative, and a perplexity's is in nats a token."""
    pairs = zip(score(runs, probe, after=0), score(runs, probe, after=after), strict=True)
    if next(iter(runs[0].scores_by_metric[probe])) == "perplexity":
        return [math.log(base / tuned) for base, tuned in pairs]
    return [tuned - base for base, tuned in pairs]
