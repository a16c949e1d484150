"""The search. Its sampler is seeded and each trial's score is kept, so a second command retraces it and goes on."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

import optuna

from clforget.errors import Diverged, UserError
from clforget.hashing import digest
from clforget.recipe import Recipe
from clforget.runner.sequence import SequenceRun
from clforget.runner.study import Plan, Study
from clforget.tracking.files import read_json, write_json
from clforget.tracking.mlflow_log import Tracker
from clforget.tuning.space import Space, Span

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
    #: Each trial's text and score, which is None if it diverged. The first is the strategy as written.
    trials: list[tuple[str, float | None]]
    #: For `run` to hold out the same validation rows, where the scenario has none.
    overrides: dict[str, int]


class Search:
    def __init__(self, study: Study, seeds: Sequence[int], asked: Mapping[str, Span], *, probes: bool) -> None:
        self._study, self._seeds, self._asked, self._probes = study, seeds, asked, probes
        self._folder = study.setting.out / FOLDER
        self._tracker = Tracker(f"{study.name} (tuning)", self._folder)

    def tune(self, recipes: Sequence[Recipe], trials: int) -> list[Tuned]:
        plans = self._study.plan(recipes, self._seeds)
        return [self._tune([plan for plan in plans if plan.recipe.text == recipe.text], trials) for recipe in recipes]

    def _tune(self, plans: Sequence[Plan], trials: int) -> Tuned:
        recipe, sequence = plans[0].recipe, self._study.sequence(plans[0])
        if self._probes and not any(probe.validation for probe in sequence.probes):
            raise UserError("no probe has validation rows to tune on. Give them data.validation or limit.validation.")
        space = Space(recipe, sequence.tasks[0].settings, self._asked)
        known, references = self._study.known.strategies, [reference.name for reference in sequence.references]
        tried: list[tuple[str, float | None]] = []
        with _optuna_silenced():
            sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=RANDOM_TRIALS)
            search = optuna.create_study(direction="maximize", sampler=sampler)
            search.enqueue_trial(space.defaults)
            for number in range(trials if space.distributions else 1):
                trial = search.ask(space.distributions)
                text = space.text(trial.params) if number else recipe.text
                score = self._score(plans, Recipe.parse(text, known, references))
                search.tell(trial, score, optuna.trial.TrialState.PRUNED if score is None else None)
                self._study.setting.reporter.tried(f"trial {number + 1}/{trials}, {text}", score)
                tried.append((text, score))
        if not (finished := [(text, score) for text, score in tried if score is not None]):
            raise UserError(f"every trial of {recipe.text} diverged. Lower the scenario's learning rates.")
        return Tuned(recipe.text, *max(finished, key=lambda trial: trial[1]), tried, dict(self._study.setting.held_out))

    def _score(self, plans: Sequence[Plan], recipe: Recipe) -> float | None:
        """The mean over seeds and orders. A trial's checkpoints last only until it has its score."""
        work = self._folder / "work"
        setting = replace(
            self._study.setting, out=work, tracker=self._tracker, reporter=self._study.setting.reporter.brief()
        )
        runs = []
        for plan in plans:
            own = replace(plan, recipe=recipe.with_defaults(plan.reader.options))
            sequence = self._study.sequence(own).on_validation(probes=self._probes)
            runs.append(SequenceRun(setting, sequence, own.order, own.recipe, own.seed))
        record = self._folder / "trials" / f"{digest([run.key for run in runs])}.json"
        if not record.exists():
            scores = []
            try:
                while runs:  # each holds a model, which goes with it
                    metrics = runs.pop(0).execute(recipe.text).metrics
                    scores.append((metrics["average"] or 0.0) + (metrics["robustness"] or 0.0))
            except Diverged:
                scores = []
            write_json(record, FORMAT, {"strategy": recipe.text, "score": fmean(scores) if scores else None})
            shutil.rmtree(work, ignore_errors=True)
        return read_json(record, FORMAT)["score"]


@contextmanager
def _optuna_silenced() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
