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

from clforget.errors import Damaged, UserError
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.runner.restoring import check_origins
from clforget.runner.resume_from import Start
from clforget.runner.single_run import SequenceRun
from clforget.runner.study import Plan, Study, named
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.config import TrainSettings
from clforget.tracking.checkpoints.keys import decoding_key, metric_keys, training_key
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.ownership import is_ours, remove_ours
from clforget.tracking.results import FILE, Results, RunResult
from clforget.utils import distributed
from clforget.utils.call_syntax import parse_calls
from clforget.utils.hashing import digest

log = logging.getLogger(__name__)

#: Lists the failures of commands in which no run finished, and which so leave `results.json` alone.
ONLY_FAILED = "failures/runs.json"
#: An entry of `Results.failed`.
Failed = dict[str, Any]


class History:
    def __init__(
        self, study: Study, identity: Iterable[str], *, overwrite: bool, inherited_failures: Iterable[Failed] = ()
    ) -> None:
        self._inherited_failures = inherited_failures
        self._study, self._out, self.identity = study, study.out, list(identity)
        self._listings = [] if overwrite else distributed.run_on_main(lambda: _listings(self._out))
        self._latest = next((listing for listing in self._listings if listing.file == FILE), None)
        self._scenario_keys: dict[str, str] = {}
        #: Finished runs that were not asked for again. They are scored as the scenario now is, and train nothing.
        self.finished: list[Plan] = []
        #: Those whose plugin or checkpoints are gone, each with the results that it is from. They stay as they are.
        self.carried: list[tuple[RunResult, Results]] = []
        #: A failure counts against its strategy until that run is tried again.
        self.failed: list[Failed] = []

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
                f"To resume from them, give --from {shlex.quote(str(self._out))}."
            )
        known = self._latest.identity or (_rows_learnt(self._latest) if continued else [])  # format 1 has none
        if known and not set(known) & set(self.identity):
            raise UserError(f"{self._out} has the finished runs of another scenario, on other data. {remedy}.")

    def check_all_resume(self, plans: Sequence[Plan]) -> None:
        """Where runs resume in their own folder."""
        resumed = {(plan.spec.text, plan.seed) for plan in plans}
        if self._latest and any((run.strategy, run.seed) not in resumed for run in self._latest.runs):
            raise UserError(f"{self._out / FILE} would lose the runs that do not resume. Choose another --out.")

    def sort_out(self, plans: Sequence[Plan]) -> None:
        """Find the earlier runs that stay beside `plans`."""
        self._plans = plans
        taken = {_slot(plan.spec.text, plan.seed, plan.order) for plan in plans}
        for listing in self._listings:
            for run in listing.runs:
                slot = _slot(run.strategy, run.seed, run.order_name)
                if slot not in taken and self._keep(run, listing):
                    taken.add(slot)
        self.finished = named([*plans, *self.finished])[len(plans) :]
        earlier = [own for listing in self._listings for own in listing.failed if self._still_counts(own, listing)]
        for failure in [*earlier, *self._inherited_failures]:
            if (slot := _slot(failure["strategy"], failure["seed"], failure["order_name"])) not in taken:
                self.failed.append(failure | {"scenario_key": self.scenario_key(failure["order_name"])})
                taken.add(slot)

    def _still_counts(self, failure: Failed, listing: Results) -> bool:
        if "scenario_key" not in failure:  # as in format 1
            return listing is self._latest
        return failure["scenario_key"] == self.scenario_key(failure["order_name"])

    def scenario_key(self, order: str) -> str:
        """See `RunResult.scenario_key`."""
        if order not in self._scenario_keys:
            self._scenario_keys[order] = self._key_of(order)
        return self._scenario_keys[order]

    def _key_of(self, order: str) -> str:
        study = self._study
        start = next((plan.start for plan in self._plans if plan.order == order), self._plans[0].start)
        sequence = study.sequence(Plan(order, StrategySpec("", [], {}), 0, start))
        trained = [training_key(task) for task in [*sequence.tasks, *sequence.references]]
        scored = [(task.name, task.fingerprints, metric_keys(task), decoding_key(task)) for task in sequence.scored]
        return digest(study.model.fingerprint, study.device.type, trained, scored)

    def in_order(self, runs: Sequence[RunResult]) -> list[RunResult]:
        """Earlier runs keep their places, unless the command asked for them all. The first is the baseline."""
        if not self._latest or not (self.finished or self.carried):
            return list(runs)
        strategies = [run.strategy for run in [*self._latest.runs, *runs]]
        return sorted(runs, key=lambda run: (strategies.index(run.strategy), run.seed))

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
        present = {own for run in results.runs for key in run.checkpoints for own in _scored_at(run, key)}
        for listing in self._listings:
            ends = {own for run in listing.runs for own in _scored_at(run, run.checkpoints[-1])}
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
            return self._carry(run, listing)
        with suppress(UserError):  # as when it had other heads
            if plan.start is None and self._keys_of(plan) != run.checkpoints:
                return False
            if not all(Checkpoint(self._out, key).is_whole() for key in run.checkpoints):
                return self._carry(run, listing)
            if plan.start is None or self._resumed_alike(plan, plan.start):
                self.finished.append(plan)
                return True
        return False

    def _carry(self, run: RunResult, listing: Results) -> bool:
        if fits := run.scenario_key == self.scenario_key(run.order_name):
            self.carried.append((replace(run, trained_tasks=[]), listing))
        return fits

    def _plan_of(self, run: RunResult) -> Plan:
        study = self._study
        spec = StrategySpec.parse(
            run.strategy, study.registry.strategies, study.references, resumed=bool(self._plans[0].start)
        )
        check_origins(vars(run), study.registry, spec.options())
        start = Start.at_end_of(run, self._out) if self._plans[0].start else None
        spec = spec.with_defaults(run.options) if start else spec
        return study.resolved(Plan(run.order_name, replace(spec, tuned_from=run.tuned_from), run.seed, start))

    def _keys_of(self, plan: Plan) -> list[str]:
        study = self._study.for_seed(plan.seed)
        return SequenceRun(study, study.sequence(plan), plan.order, plan.spec, plan.seed).result.checkpoints

    def _resumed_alike(self, plan: Plan, end: Start) -> bool:
        """Whether a run that resumed from another has learnt what this command's will. Its keys do not tell."""
        study, about = self._study.for_seed(plan.seed), end.checkpoint.about()
        start = next((own for own in self._plans if own.order == plan.order), self._plans[0]).start
        assert start is not None
        tasks, new = study.sequence(replace(plan, start=start)).tasks, slice(len(start.outlines), None)
        return (
            about["model_fingerprint"].partition("-")[0] == study.loaded_fingerprint.partition("-")[0]
            and (about["pretraining"], about["defaults"]) == (study.pretraining, study.defaults)
            and [task.fingerprints["train"] for task in tasks] == [own["rows"] for own in end.outlines]
            and [task.settings for task in tasks[new]]
            == [TrainSettings(**own["settings"]) for own in end.outlines[new]]
        )


def _listings(out: Path) -> list[Results]:
    """The latest first."""
    superseded = sorted((file.name for file in out.glob("results-*.json")), key=lambda n: (len(n), n), reverse=True)
    found = []
    for name in [FILE, *superseded, ONLY_FAILED]:
        with suppress(Damaged):
            found += [replace(Results.load(out / name), folder=out, file=name)] if is_ours(out, name) else []
    return found


def _rows_learnt(results: Results) -> list[str]:
    outlines = (outline for run in results.runs for outline in Start.at_end_of(run, results.folder).outlines)
    return [digest(outline["name"], outline["rows"]) for outline in outlines]


def _scored_at(run: RunResult, key: str) -> list[tuple[Any, ...]]:
    """That the run has this checkpoint, and the tasks that it has scores for."""
    scored = [name for name in run.order if run.scores[name][-1] is not None]
    return [(_slot(run.strategy, run.seed, ""), key, name) for name in [None, *scored]]


def _slot(strategy: str, seed: int, order: str) -> tuple[str, int, str]:
    """The same however the strategy's text is spaced and quoted."""
    return repr(parse_calls(strategy)), seed, order
