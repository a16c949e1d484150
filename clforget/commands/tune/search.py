"""The search. Its sampler is seeded and each trial's score is kept, so a second command retraces it and resumes."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, geometric_mean
from typing import Any

import optuna

from clforget.commands.tune.space import Space, Span
from clforget.errors import Diverged, RunsFailed, UserError
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.reporting.formatting import PERCENT_SCALES, ScoreFormat
from clforget.runner.failures import Failure
from clforget.runner.single_run import SequenceRun
from clforget.runner.study import Plan, Study
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.metrics.scales import Scale, one_scale, scale_free
from clforget.tasks.task import Task
from clforget.tracking.atomic_io import locked, read_if_whole, write_checked
from clforget.tracking.results import RunResult
from clforget.utils import distributed

FORMAT = 1
FOLDER = "tuning"
#: TPE's own default of ten would leave a small budget all random.
RANDOM_TRIALS = 5


@dataclass(frozen=True)
class Tuned:
    """What `clforget.tune` found for one strategy. Scores are on validation rows."""

    strategy: str
    #: The best trial's text, to pass to `run`.
    best: str
    score: float
    #: Each trial's text and score, which is None if it diverged or failed. The first is the strategy as written.
    trials: list[tuple[str, float | None]]
    #: For `run` to hold out the same validation rows, where the scenario has none.
    overrides: dict[str, int]
    #: Whether tables show such a score in %.
    in_percent: bool


def score_in_words(score: float | None, *, in_percent: bool) -> str:
    return "failed" if score is None else ScoreFormat(in_percent).number(score) + "%" * in_percent


class _Line:
    """The search for one strategy."""

    def __init__(self, plans: Sequence[Plan], space: Space, trials: int) -> None:
        self.plans, self.spec, self._space = plans, plans[0].spec, space
        self.trials = trials if space.distributions else 1
        self.tried: list[tuple[str, float | None]] = []
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=RANDOM_TRIALS)
        self.search = optuna.create_study(direction="maximize", sampler=sampler)
        self.search.enqueue_trial(space.defaults)

    def ask(self) -> Iterator[tuple[optuna.Trial, str]]:
        """The random trials come together, since none depends on another's score."""
        for number in range(len(self.tried), min(self.trials, max(RANDOM_TRIALS, len(self.tried) + 1))):
            trial = self.search.ask(self._space.distributions)
            yield trial, self._space.text(trial.params) if number else self.spec.text


class Search:
    def __init__(self, study: Study, seeds: Sequence[int], asked: Mapping[str, Span], *, probes: bool) -> None:
        self._study, self._seeds, self._asked, self._probes = study, seeds, asked, probes
        self._references: list[str] = []
        self._causes: list[str] = []
        self._mixed = self._in_percent = False

    def tune(self, specs: Sequence[StrategySpec], trials: int) -> list[Tuned]:
        plans = self._study.plan(specs, self._seeds)
        sequences = [self._study.sequence(plan) for plan in {plan.order: plan for plan in plans}.values()]
        scored = [task for own in sequences for task in [*own.tasks, *own.probes * self._probes] if task.validation]
        self._mixed = not one_scale(Scale.of(task, task.validation) for task in scored)
        self._in_percent = not self._mixed and all(task.metrics[0].scale in PERCENT_SCALES for task in scored)
        with _optuna_silenced():
            lines = [self._line([plan for plan in plans if plan.spec.text == r.text], trials) for r in specs]
            while asked := [(line, trial, text) for line in lines for trial, text in line.ask()]:
                for (line, trial, text), score in zip(asked, self._scores(asked), strict=True):
                    line.search.tell(trial, score, optuna.trial.TrialState.PRUNED if score is None else None)
                    line.tried.append((text, score))
        return [self._tuned(line) for line in lines]

    def _line(self, plans: Sequence[Plan], trials: int) -> _Line:
        sequence = self._study.sequence(plans[0])
        if self._probes and not any(probe.validation for probe in sequence.probes):
            raise UserError("no probe has validation rows to tune on. Give them data.validation or limit.validation.")
        self._references = [reference.name for reference in sequence.references]
        return _Line(plans, Space(plans[0].spec, sequence.tasks[0].settings, self._asked), trials)

    def _scores(self, asked: Sequence[tuple[_Line, optuna.Trial, str]]) -> list[float | None]:
        """Each trial's mean over seeds and orders, or None if one of its runs failed."""
        study, plans, owners = self._study, [], []
        for number, (line, _, text) in enumerate(asked):
            spec = StrategySpec.parse(text, study.registry.strategies, self._references)
            plans += [replace(p, spec=spec.with_defaults(study.reader(p.order).options), name=text) for p in line.plans]
            owners += [number] * len(line.plans)
        parts: list[list[Any]] = [[] for _ in asked]
        for position, outcome in study.each(
            partial(score_on_validation, probes=self._probes, mixed=self._mixed), plans
        ):
            if isinstance(outcome, Failure):
                if outcome.is_user_error:
                    raise UserError(str(outcome))
                study.reporter.failed(outcome.name, outcome.cause)
                self._causes.append(str(outcome))
            (line, trial, text), own = asked[owners[position]], parts[owners[position]]
            own.append(None if isinstance(outcome, Failure) else outcome)
            if len(own) == len(line.plans):
                said = score_in_words(self._mean(own), in_percent=self._in_percent) + " on validation" * (
                    None not in own
                )
                study.reporter.tried(f"trial {trial.number + 1}/{line.trials}, {text}", said)
        return list(map(self._mean, parts))

    def _mean(self, scores: Sequence[Any]) -> float | None:
        return None if None in scores else (geometric_mean if self._mixed else fmean)(scores)

    def _tuned(self, line: _Line) -> Tuned:
        if not (finished := [(text, score) for text, score in line.tried if score is not None]):
            if self._causes:
                raise RunsFailed(f"every trial of {line.spec.text} failed. {self._causes[-1]}")
            raise UserError(f"every trial of {line.spec.text} diverged. Lower the scenario's learning rates.")
        best = max(finished, key=lambda trial: trial[1])
        return Tuned(line.spec.text, *best, line.tried, dict(self._study.held_out), self._in_percent)


def score_on_validation(study: Study, plan: Plan, *, probes: bool, mixed: bool) -> float | None:
    """None if it diverges. A trial's checkpoints last only until it has its score.

    `mixed` says that the scores are on different scales.
    """
    folder, outbox = study.out / FOLDER, replace(study.outbox, experiment=f"{study.name} (tuning)")
    study = replace(study, outbox=outbox, reporter=study.reporter.brief())
    sequence = study.sequence(plan).on_validation(probes=probes)
    run = SequenceRun(study, sequence, plan.order, plan.spec, plan.seed)
    name = run.result.key + "-geometric" * mixed
    run.folder, record = folder / "work" / run.result.key, folder / "trials" / f"{name}.json"
    with locked(run.folder):  # two trials may be the same
        if (kept := distributed.run_on_main(lambda: read_if_whole(record, FORMAT))) is None:
            kept = {"strategy": plan.spec.text, "score": None}
            with suppress(Diverged):
                kept["score"] = _score(run.execute(plan.name), sequence, mixed=mixed)
            distributed.run_on_main(lambda: write_checked(record, FORMAT, kept, durable=True))
        distributed.run_on_main(lambda: shutil.rmtree(run.folder / "checkpoints", ignore_errors=True))
    return kept["score"]


def _score(result: RunResult, sequence: TaskSequence, *, mixed: bool) -> float:
    """The final average plus the probes' change. Across scales: the geometric mean, times the probes' ratio."""

    def summary(tasks: Sequence[Task], position: int) -> float:
        return scale_free((task.metrics[0], result.scores[task.name][position] or 0.0) for task in tasks)

    probes = [probe for probe in sequence.probes if result.scores[probe.name][0] is not None]
    if unscored := [task.name for task in [*sequence.tasks, *probes] if result.scores[task.name][-1] is None]:
        raise UserError(f"{unscored[0]} has no final score on its validation rows, so trials cannot be compared.")
    if not mixed:
        return (result.metrics["average"] or 0.0) + (result.metrics["robustness"] or 0.0)
    return summary(sequence.tasks, -1) * (summary(probes, -1) / summary(probes, 0) if probes else 1)


@contextmanager
def _optuna_silenced() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
