"""The runs that earlier commands left in a results folder. None of them is dropped unasked.

Those of the present scenario stay in `results.json`. Those that it supersedes are listed in `results-N.json`, from
which they can still be reported, exported and continued.
"""

import logging
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from clforget import team
from clforget.calls import parse_calls
from clforget.errors import Damaged, UserError
from clforget.hashing import digest
from clforget.recipe import Recipe
from clforget.runner.continuing import Start
from clforget.runner.reviving import check_origins, check_same_model
from clforget.runner.sequence import SequenceRun
from clforget.runner.study import Plan, Study, named
from clforget.scenario.experiences import TaskSequence
from clforget.tracking.checkpoints import metric_keys, training_key
from clforget.tracking.ownership import is_ours, remove_ours
from clforget.tracking.results import FILE, Results, RunResult

log = logging.getLogger(__name__)


class History:
    def __init__(self, study: Study, identity: Iterable[str], *, overwrite: bool) -> None:
        self._study, self._out, self.identity = study, study.setting.out, list(identity)
        self._listings = [] if overwrite else team.agreed(lambda: _listings(self._out))
        self._latest = next((listing for listing in self._listings if listing.file == FILE), None)
        self._scenario_keys: dict[str, str] = {}
        #: Finished runs that were not asked for again. They are scored as the scenario now is, and train nothing.
        self.finished: list[Plan] = []
        #: Those whose plugin is not at hand, each with the results that it is from. They stay as they are.
        self.carried: list[tuple[RunResult, Results]] = []
        #: A failure counts against its strategy until that run is tried again.
        self.failed: list[dict[str, Any]] = []

    def check_same_scenario(self, sequences: Sequence[TaskSequence], *, continued: bool = False) -> None:
        """Refuse to put another scenario's runs in the place of those that are there."""
        tasks = [task for sequence in sequences for task in sequence.tasks]
        self.identity = sorted({*self.identity, *(digest(task.name, task.fingerprints["train"]) for task in tasks)})
        if self._latest is None:
            return
        remedy, names = "Choose another --out, or give --overwrite to replace them", {task.name for task in tasks}
        if lost := [name for run in self._latest.runs for name in run.order if name not in names]:
            raise UserError(
                f"{self._out} has finished runs that learnt {lost[0]}, and this command would not. {remedy}. "
                f"To go on from them, give --from {shlex.quote(str(self._out))}."
            )
        known = self._latest.identity or (_rows_learnt(self._latest) if continued else [])  # format 1 has none
        if known and not set(known) & set(self.identity):
            raise UserError(f"{self._out} has the finished runs of another scenario, on other data. {remedy}.")

    def check_all_go_on(self, plans: Sequence[Plan]) -> None:
        """Where runs go on in their own folder."""
        going_on = {(plan.recipe.text, plan.seed) for plan in plans}
        if self._latest and any((run.strategy, run.seed) not in going_on for run in self._latest.runs):
            raise UserError(f"{self._out / FILE} would lose the runs that do not go on. Choose another --out.")

    def sort_out(self, plans: Sequence[Plan]) -> None:
        """Find the earlier runs that stay beside `plans`."""
        self._plans = plans
        taken = {_slot(plan.recipe.text, plan.seed, plan.order) for plan in plans}
        for listing in self._listings:
            for run in listing.runs:
                slot = _slot(run.strategy, run.seed, run.order_name)
                if slot not in taken and self._keep(run, listing):
                    taken.add(slot)
        self.finished = named([*plans, *self.finished])[len(plans) :]
        self.failed = [
            failure
            for failure in (self._latest.failed if self._latest else ())
            if _slot(failure["strategy"], failure["seed"], failure["order_name"]) not in taken
            if failure.get("scenario_key") in (None, self.scenario_key(failure["order_name"]))  # None in format 1
        ]

    def scenario_key(self, order: str) -> str:
        """See `RunResult.scenario_key`."""
        if order not in self._scenario_keys:
            self._scenario_keys[order] = self._key_of(order)
        return self._scenario_keys[order]

    def _key_of(self, order: str) -> str:
        study = self._study
        start = next((plan.start for plan in self._plans if plan.order == order), self._plans[0].start)
        sequence = study.sequence(Plan(order, Recipe("", [], {}), 0, start))
        trained = [training_key(task) for task in [*sequence.tasks, *sequence.references]]
        scored = [(task.name, task.fingerprints, metric_keys(task), task.decoding) for task in sequence.scored]
        return digest(study.setting.model.fingerprint, study.setting.device.type, trained, scored)

    def in_order(self, runs: Sequence[RunResult]) -> list[RunResult]:
        """Earlier runs keep their places, unless the command asked for them all. The first is the baseline."""
        if not self._latest or not (self.finished or self.carried):
            return list(runs)
        places = {strategy: n for n, strategy in enumerate(dict.fromkeys(run.strategy for run in self._latest.runs))}
        return sorted(runs, key=lambda run: (places.get(run.strategy, len(places)), run.seed))

    def lists_the_same(self, results: Results) -> bool:
        earlier = self._latest and ([run.scores for run in self._latest.runs], [run.key for run in self._latest.runs])
        return (
            earlier == ([run.scores for run in results.runs], [run.key for run in results.runs]) and not results.failed
        )

    def set_aside(self) -> None:
        """Before `results.json` is written again, since the command may be killed before it has all its runs."""
        if self._latest and self._latest.file == FILE:
            self._latest.file = next(name for n in count(1) if not (self._out / (name := f"results-{n}.json")).exists())
            self._latest.save()

    def tidy(self, results: Results) -> None:
        """Remove the lists that add nothing to `results`, in whose runs an appended task's earlier ones go on."""
        present = {(_slot(run.strategy, run.seed, ""), key) for run in results.runs for key in run.checkpoints}
        for listing in self._listings:
            ends = {(_slot(run.strategy, run.seed, ""), run.checkpoints[-1]) for run in listing.runs}
            if ends <= present:
                remove_ours(self._out, [listing.file])
            elif listing is self._latest:
                log.warning("earlier runs no longer fit the scenario, and are listed in %s", self._out / listing.file)
            present |= ends

    def _keep(self, run: RunResult, listing: Results) -> bool:
        study = self._study
        if run.order_name not in {*study.orders, *(plan.order for plan in self._plans)}:
            return False
        try:
            plan = self._plan_of(run)
        except UserError:
            if kept := run.scenario_key == self.scenario_key(run.order_name):
                self.carried.append((replace(run, trained_tasks=[]), listing))
            return kept
        with suppress(UserError):  # as when its checkpoints are damaged, or it had other heads
            if self._is_finished(plan, run):
                self.finished.append(plan)
                return True
        return False

    def _plan_of(self, run: RunResult) -> Plan:
        study = self._study
        recipe = Recipe.parse(run.strategy, study.known.strategies, study.references)
        check_origins(vars(run), study.known, recipe.options())
        start = Start.at_end_of(run, self._out) if self._plans[0].start else None
        recipe = recipe.with_defaults(run.options) if start else recipe
        return study.resolved(Plan(run.order_name, replace(recipe, tuned_from=run.tuned_from), run.seed, start))

    def _is_finished(self, plan: Plan, run: RunResult) -> bool:
        study = self._study.for_seed(plan.seed)
        sequence = study.sequence(plan)
        if plan.start:  # its keys are inherited, so only its tasks tell
            asked = study.sequence(next((own for own in self._plans if own.order == plan.order), self._plans[0]))
            same = [task.fingerprints["train"] for task in asked.tasks] == [own["rows"] for own in plan.start.outlines]
            check_same_model(study.setting.model, plan.start.checkpoint.about())
            return same and all(link.is_whole() for link in plan.start.checkpoint.chain())
        again = SequenceRun(study.setting, sequence, plan.order, plan.recipe, plan.seed)
        links = (again.checkpoint(position) for position in range(1, len(run.checkpoints) + 1))
        return again.result.checkpoints == run.checkpoints and all(link.is_whole() for link in links)


def _listings(out: Path) -> list[Results]:
    """The latest first."""
    superseded = sorted(out.glob("results-*.json"), key=lambda file: (len(file.name), file.name), reverse=True)
    listings = []
    for file in [out / FILE, *superseded]:
        with suppress(Damaged):
            listings += [Results.load(file)] if is_ours(out, file.name) else []
    return listings


def _rows_learnt(results: Results) -> list[str]:
    outlines = (outline for run in results.runs for outline in Start.at_end_of(run, results.folder).outlines)
    return [digest(outline["name"], outline["rows"]) for outline in outlines]


def _slot(strategy: str, seed: int, order: str) -> tuple[str, int, str]:
    """The same however the strategy's text is spaced and quoted."""
    return repr(parse_calls(strategy)), seed, order
