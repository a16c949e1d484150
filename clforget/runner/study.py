"""A scenario that is open, with its data and its model, and the plans for a command's runs on it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, Protocol, TypeVar

from clforget import team
from clforget.errors import RunsFailed, UserError, within
from clforget.recipe import Recipe
from clforget.registry import Registry
from clforget.retention.damage import LayerInspector
from clforget.runner import continuing, reviving
from clforget.runner.continuing import Start
from clforget.runner.diagnosis import Diagnosis
from clforget.runner.failures import Failure, attempt
from clforget.runner.sequence import SequenceRun, Setting
from clforget.runner.suitability import check_plan
from clforget.scenario.experiences import BenchmarkReader, TaskSequence
from clforget.seeding import CPU
from clforget.tasks.task import Task
from clforget.tracking.checkpoints import Checkpoint
from clforget.tracking.results import FILE, Results
from clforget.training.learner import Learner

log = logging.getLogger(__name__)

T = TypeVar("T")

PRETRAINING = "pretraining"


@dataclass(frozen=True)
class Plan:
    """A run that is yet to be made."""

    order: str
    recipe: Recipe
    seed: int
    start: Start | None = None
    #: What it is called in MLflow and in progress lines.
    name: str = ""


class Performer(Protocol):
    def each(self, study: "Study", work: Callable[..., Any], plans: Sequence[Plan]) -> Iterator[tuple[int, Any]]: ...


@dataclass
class Study:
    name: str
    setting: Setting
    orders: Mapping[str, BenchmarkReader]
    known: Registry
    diagnostics: Sequence[str]
    #: Where the model came from, unless it is an `nn.Module`.
    source: dict[str, Any] | None
    workers: Performer | None = None
    _diagnoses: dict[str, Diagnosis] = field(default_factory=dict)

    def each(self, work: Callable[["Study", Plan], T], plans: Sequence[Plan]) -> Iterator[tuple[int, T | Failure]]:
        """Each plan's position and what came of it, as they end."""
        if self.workers:
            return self.workers.each(self, work, plans)
        return ((number, self.attempt(work, plan)) for number, plan in enumerate(plans))

    def attempt(self, work: Callable[["Study", Plan], T], plan: Plan) -> T | Failure:
        return attempt(partial(work, self, plan), plan.name, self.setting.out)

    def plan(self, recipes: Sequence[Recipe], seeds: Sequence[int]) -> list[Plan]:
        """Every strategy with every seed in every order. The model is pretrained now, if the scenario asks."""
        plans = [
            Plan(order, recipe.with_defaults(reader.options), seed)
            for (order, reader), recipe, seed in product(self.orders.items(), recipes, seeds)
        ]
        self._try_out([plan for plan in plans if plan.seed == seeds[0]])
        if self.setting.pretraining is None and (tasks := self.reader(plans[0].order).pretraining()):
            _check_validation_rows(tasks)
            ((_, key),) = self.each(pretrain, [Plan(plans[0].order, Recipe(PRETRAINING, [], {}), 0, name=PRETRAINING)])
            if isinstance(key, Failure):
                raise RunsFailed(str(key), by_mistake=key.by_mistake)
            self.start_after(key)
        for plan in plans:
            if plan.seed == seeds[0]:
                check_plan(self.setting.model, plan.recipe, self.sequence(plan))
        return _named(plans)

    def start_after(self, pretraining: str | None) -> None:
        """From now on, the model as it came is that of the checkpoint with this key."""
        if pretraining and self.setting.pretraining is None:
            model = reviving.after_pretraining(
                self.setting.model, Checkpoint(self.setting.out, pretraining), self.known
            )
            self.setting = replace(self.setting, model=model, pretraining=pretraining)

    def plan_from(self, starts: Sequence[tuple[Start, Recipe]]) -> list[Plan]:
        """Each goes on in the scenario's order of the same name, or else in its first."""
        first, out = starts[0][0].checkpoint, self.setting.out
        if first.out.samefile(out) and (out / FILE).exists():
            going_on = {(start.strategy, start.seed) for start, _ in starts}
            if any((run.strategy, run.seed) not in going_on for run in Results.load(out).runs):
                raise UserError(f"{out / FILE} would lose the runs that do not go on. Choose another --out.")
        reviving.check_same_model(self.setting.model, first.about())
        ends, pretraining = [start.checkpoint for start, _ in starts], first.about()["pretraining"]
        ends += [Checkpoint(first.out, pretraining)] if pretraining else []
        team.agreed(lambda: [checkpoint.copied_to(out) for end in ends for checkpoint in end.chain()])
        self.start_after(pretraining)
        plans = [Plan(start.order or next(iter(self.orders)), recipe, start.seed, start) for start, recipe in starts]
        self._try_out(plans)
        for doubt in dict.fromkeys(d for p in plans if p.start for d in continuing.doubts(self.sequence(p), p.start)):
            log.warning("%s", doubt)
        return _named(plans)

    def reader(self, order: str) -> BenchmarkReader:
        return self.orders.get(order, next(iter(self.orders.values())))

    def sequence(self, plan: Plan) -> TaskSequence:
        reader = self.reader(plan.order)
        sequence = reader.read(plan.recipe.train)
        if plan.start is None:
            return sequence
        return continuing.continued(sequence, plan.start, self.known, numbered_heads=reader.is_ours)

    def diagnosis(self, order: str) -> Diagnosis | None:
        if self.diagnostics and order not in self._diagnoses:
            self._diagnoses[order] = Diagnosis(self._inspector, self.diagnostics, self.reader(order).read({}))
        return self._diagnoses.get(order)

    @cached_property
    def _inspector(self) -> LayerInspector:
        return LayerInspector(self.setting.model)

    def _try_out(self, plans: Sequence[Plan]) -> None:
        """So that a misspelt target, or a task that a strategy cannot learn, is reported before anything trains."""
        for text in dict.fromkeys(plan.recipe.text for plan in plans):
            own = [plan for plan in plans if plan.recipe.text == text]
            sequences = [self.sequence(plan) for plan in own]
            pairs = zip(own, sequences, strict=True)
            tasks = [task for plan, s in pairs for task in s.tasks[len(plan.start.outlines) if plan.start else 0 :]]
            _check_validation_rows(tasks)
            strategies = own[0].recipe.instantiate()
            if not any(strategy.selects_weights or hasattr(strategy, "check_task") for strategy in strategies):
                continue
            try:
                with within(f"strategy {text!r}"):
                    learner = Learner(self.setting.model, strategies, 0, CPU, sequences[0].references)
                    for task in tasks:
                        with within(task.name):
                            learner.check(task)
            except UserError:
                raise
            except (Exception, SystemExit):  # a fault of the plugin's, which then fails its own runs and no others
                continue


def pretrain(study: Study, plan: Plan) -> str:
    """Returns the key of its last checkpoint."""
    setting = replace(study.setting, model=reviving.headless(study.setting.model))
    run = SequenceRun(setting, TaskSequence(study.reader(plan.order).pretraining()), PRETRAINING, plan.recipe, 0)
    return run.execute(plan.name).checkpoints[-1]


def _named(plans: Sequence[Plan]) -> list[Plan]:
    ordered, seeded = len({plan.order for plan in plans}) > 1, any(plan.seed for plan in plans)
    return [
        replace(plan, name=", ".join([plan.recipe.text, *[plan.order] * ordered, *[f"seed {plan.seed}"] * seeded]))
        for plan in plans
    ]


def _check_validation_rows(tasks: Sequence[Task]) -> None:
    for task in tasks:
        if task.settings.patience and not task.validation:
            raise UserError(
                f"{task.name}: patience stops on validation rows, and it has none. "
                "Name them in data.validation, or hold some training rows out with limit.validation."
            )
