"""A scenario that is open, with its data and its model, and the plans for a command's runs on it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from clforget.errors import RunsFailed, UserError, within
from clforget.evaluation.diagnostics.layer_inspector import LayerInspector
from clforget.migrations import BUILT_IN, DEFAULTS
from clforget.models.base import Pretrained
from clforget.models.network import precision
from clforget.models.quantized import CANNOT_TRAIN
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.reporting.progress import Reporter
from clforget.runner import restoring, resume_from
from clforget.runner.check_settings import KEEPS_EXAMPLES, check_own_rates, check_own_settings, check_validation_rows
from clforget.runner.check_strategy import check_plan
from clforget.runner.diagnostics import Diagnosis
from clforget.runner.failures import Failure, attempt
from clforget.runner.resume_from import Start
from clforget.runner.single_run import SequenceRun
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader, TaskSequence
from clforget.tasks.task import SELF
from clforget.tracking.checkpoints.keys import boundary_keys
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.mlflow.outbox import Outbox
from clforget.training.learner import Learner
from clforget.utils import distributed
from clforget.utils.rng import CPU

T = TypeVar("T")

PRETRAINING = "pretraining"


@dataclass(frozen=True)
class Plan:
    """A run that is yet to be made."""

    order: str
    spec: StrategySpec
    seed: int
    start: Start | None = None
    #: What it is called in MLflow and in progress lines.
    name: str = ""


class Executor(Protocol):
    def each(self, study: "Study", work: Callable[..., Any], plans: Sequence[Plan]) -> Iterator[tuple[int, Any]]: ...


@dataclass(kw_only=True)
class Study:
    """What all of a command's runs share."""

    name: str
    model: Pretrained
    #: Of the model before any pretraining.
    loaded_fingerprint: str
    #: Where the model came from, unless it is an `nn.Module`.
    source: dict[str, Any] | None
    orders: Mapping[str, BenchmarkReader]
    registry: Registry
    device: torch.device
    out: Path
    outbox: Outbox
    reporter: Reporter
    checkpoint_minutes: float
    diagnostics: Sequence[str]
    #: Where examples' texts may be written.
    examples: str
    #: The version of the defaults in force.
    defaults: int
    #: Whether the head that the model came with, or has from pretraining, is dropped.
    new_head: bool
    #: The overrides that say which validation rows were held out for tuning.
    held_out: Mapping[str, int]
    #: The key of the checkpoint at which pretraining ended.
    pretraining: str | None = None
    #: Makes the model that a seed starts from, where seeds differ in that.
    model_for: Callable[[int], Pretrained] | None = None
    #: The heads' settings that nobody gave, and that follow the backbone's, as a plain module's do.
    following: Collection[str] = ()
    workers: Executor | None = None
    _diagnoses: dict[str, Diagnosis] = field(default_factory=dict)

    @property
    def base_files(self) -> str | None:
        """The name of the copy of the base model's small files."""
        return self.source["files"] if self.source else None

    @property
    def began_in_format_1(self) -> bool:
        return self.defaults == 1

    @property
    def platform(self) -> str:
        """What all keys depend on besides the model. Some defaults are in no setting, so their version counts."""
        return f"{self.device.type} {precision(self.model, self.device)}" + f" {self.defaults}" * (
            not self.began_in_format_1
        )

    def base_checkpoint(self) -> Checkpoint:
        """It holds the base model's predictions, which all runs share."""
        return Checkpoint(self.out, boundary_keys(self.model.fingerprint, self.platform, "", 0, [])[0])

    def each(self, work: Callable[["Study", Plan], T], plans: Sequence[Plan]) -> Iterator[tuple[int, T | Failure]]:
        """Each plan's position and what came of it, as they end."""
        if self.workers:
            return self.workers.each(self, work, plans)
        return ((number, self.attempt(work, plan)) for number, plan in enumerate(plans))

    def attempt(self, work: Callable[["Study", Plan], T], plan: Plan) -> T | Failure:
        out, texts = self.out, self.examples != "none"
        return attempt(lambda: work(self.for_seed(plan.seed), self.resolved(plan)), plan.name, out, texts=texts)

    def for_seed(self, seed: int) -> "Study":
        if self.model_for is None:
            return self
        model = self.model_for(seed)
        return replace(self, model=model, loaded_fingerprint=model.fingerprint, model_for=None, _diagnoses={})

    @cached_property
    def seeded_model(self) -> bool:
        """A function may also load the same weights under every seed."""
        return self.for_seed(1).model.fingerprint != self.model.fingerprint

    def resolved(self, plan: Plan) -> Plan:
        """With the options that its task gives, and under those the defaults that the folder began with."""
        former = DEFAULTS[self.defaults].options
        ours = {name: own for name, own in former.items() if self.registry.strategies.origins.get(name) == BUILT_IN}
        return replace(plan, spec=plan.spec.with_defaults(self.reader(plan.order).options).with_defaults(ours))

    def plan(self, specs: Sequence[StrategySpec], seeds: Sequence[int]) -> list[Plan]:
        """Every strategy with every seed in every order. The model is pretrained now, if the scenario asks."""
        plans = [self.resolved(Plan(*parts)) for parts in product(self.orders, specs, seeds)]
        self._try_out([plan for plan in plans if plan.seed == seeds[0]])
        if self.pretraining is None and (tasks := self.reader(plans[0].order).pretraining()):
            if self.model_for:
                raise UserError("pretraining is done once for all seeds. Give it a module, and no function.")
            check_validation_rows(tasks)
            ((_, key),) = self.each(
                pretrain, [Plan(plans[0].order, StrategySpec(PRETRAINING, [], {}), 0, name=PRETRAINING)]
            )
            if isinstance(key, Failure):
                raise RunsFailed(str(key), is_user_error=key.is_user_error)
            self.start_after(key)
        self._check_plans(plans)
        return named(plans)

    def start_after(self, pretraining: str | None) -> None:
        """From now on, the base model is that of the checkpoint with this key."""
        if pretraining and self.pretraining is None:
            end = Checkpoint(self.out, pretraining)
            model = restoring.after_pretraining(self.model, end, self.registry, new_head=self.new_head)
            self.model, self.pretraining = model, pretraining

    def plan_from(self, starts: Sequence[tuple[Start, StrategySpec]]) -> list[Plan]:
        """Each resumes in the scenario's order of the same name, or else in its first."""
        first, out = starts[0][0].checkpoint, self.out
        present = self.references
        for start, spec in starts:
            with within(f"strategy {spec.text!r}"):
                spec.check_references(present, resumed=True)  # their files may be gone
            restoring.check_origins(start.checkpoint.about(), self.registry, spec.options())
        for seed, about in {start.seed: start.checkpoint.about() for start, _ in starts}.items():
            restoring.check_same_model(self.for_seed(seed).model, about)
            restoring.check_same_head(self.new_head, about)
        ends, pretraining = [start.checkpoint for start, _ in starts], first.about()["pretraining"]
        ends += [Checkpoint(first.out, pretraining)] if pretraining else []
        distributed.run_on_main(lambda: [checkpoint.copied_to(out) for end in ends for checkpoint in end.chain()])
        self.start_after(pretraining)
        plans = [Plan(start.order or next(iter(self.orders)), spec, start.seed, start) for start, spec in starts]
        learnt = {task.name for plan in plans for task in self.sequence(plan).tasks}
        if left := [
            task.name for own in self.orders.values() for task in own.task_sequence().tasks if task.name not in learnt
        ]:
            raise UserError(
                f"no run would learn {left[0]}, since independent tasks follow no other. "
                "Leave out --from, or remove independent from the scenario."
            )
        self._try_out(plans := list(map(self.resolved, plans)))
        self._check_plans(plans)
        return named(plans)

    @property
    def references(self) -> list[str]:
        return [reference.name for reference in next(iter(self.orders.values())).task_sequence().references]

    def reader(self, order: str) -> BenchmarkReader:
        return self.orders.get(order, next(iter(self.orders.values())))

    def sequence(self, plan: Plan) -> TaskSequence:
        reader = self.reader(plan.order)
        sequence = reader.task_sequence(plan.spec.train)
        for task, key in product(sequence.tasks, set(self.following) - plan.spec.train.keys()):
            task.settings = replace(task.settings, **{key: getattr(task.settings, key.removeprefix("head_"))})
        if plan.start is None:
            return sequence
        return resume_from.continued(sequence, plan.start, self.registry, numbered_heads=reader.is_ours)

    def diagnosis(self, order: str) -> Diagnosis | None:
        if self.diagnostics and order not in self._diagnoses:
            self._diagnoses[order] = Diagnosis(self._inspector, self.diagnostics, self.reader(order).task_sequence())
        return self._diagnoses.get(order)

    @cached_property
    def _inspector(self) -> LayerInspector:
        return LayerInspector(self.model)

    def _check_plans(self, plans: Sequence[Plan]) -> None:
        """Runs that format 1 began resume, whatever would be refused today."""
        for plan in {(plan.spec.text, plan.order): plan for plan in plans if not self.began_in_format_1}.values():
            # One that resumes without its references was checked when it had them.
            if set(plan.spec.references()) <= {*self.references, SELF}:
                check_plan(self.model, plan.spec, self.sequence(plan))

    def _try_out(self, plans: Sequence[Plan]) -> None:
        """So that a misspelt target, or a task that a strategy cannot learn, is reported before anything trains."""
        for text in dict.fromkeys(plan.spec.text for plan in plans):
            own = [plan for plan in plans if plan.spec.text == text]
            sequences = [self.sequence(plan) for plan in own]
            pairs = zip(own, sequences, strict=True)
            tasks = [task for plan, s in pairs for task in s.tasks[len(plan.start.outlines) if plan.start else 0 :]]
            check_validation_rows(tasks)
            spec, is_new = own[0].spec, own[0].start is None and not self.began_in_format_1
            strategies = spec.instantiate()
            with within(f"strategy {text!r}"):
                if self.examples == "none" and any(strategy.keeps_examples for strategy in strategies):
                    raise UserError(KEEPS_EXAMPLES)
                if self.model.quantization and not any(strategy.selects_weights for strategy in strategies):
                    raise UserError(CANNOT_TRAIN)
                if is_new:
                    check_own_settings(spec, tasks)
            if not any(strategy.selects_weights or hasattr(strategy, "check_task") for strategy in strategies):
                continue
            try:
                with within(f"strategy {text!r}"):
                    learner = Learner(self.model, strategies, 0, CPU, sequences[0].references)
                    if is_new:
                        check_own_rates(spec, learner, tasks[0], covers_head=bool(self.following))
                    for task in tasks:
                        with within(task.name):
                            learner.check_task(task)
            except UserError:
                raise
            except (Exception, SystemExit):  # a fault of the plugin's, which then fails its own runs and no others
                continue


def pretrain(study: Study, plan: Plan) -> str:
    """Returns the key of its last checkpoint."""
    study = replace(study, model=restoring.headless(study.model))
    run = SequenceRun(study, TaskSequence(study.reader(plan.order).pretraining()), PRETRAINING, plan.spec, 0)
    return run.execute(plan.name).checkpoints[-1]


def named(plans: Sequence[Plan]) -> list[Plan]:
    ordered, seeded = len({plan.order for plan in plans}) > 1, any(plan.seed for plan in plans)
    return [
        replace(plan, name=", ".join([plan.spec.text, *[plan.order] * ordered, *[f"seed {plan.seed}"] * seeded]))
        for plan in plans
    ]
