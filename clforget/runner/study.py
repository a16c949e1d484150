"""All the runs of one command."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import Any

from clforget.errors import UserError, within
from clforget.models.pretrained import Pretrained
from clforget.recipe import Recipe
from clforget.registry import Registry
from clforget.reporting.html import write_page
from clforget.reporting.plot import plot_retention
from clforget.retention.damage import LayerInspector
from clforget.runner import continuing, reviving
from clforget.runner.continuing import Start
from clforget.runner.diagnosis import Diagnosis
from clforget.runner.records import asking_of
from clforget.runner.sequence import SequenceRun, Setting
from clforget.scenario.experiences import BenchmarkReader, TaskSequence
from clforget.seeding import CPU
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.tracking.checkpoints import Checkpoint
from clforget.tracking.results import FILE, Results
from clforget.training.learner import Learner

log = logging.getLogger(__name__)

PLOT = "retention.png"
SAMPLES = "samples.html"
PRETRAINING = "pretraining"


@dataclass(frozen=True)
class Plan:
    """A run that is yet to be made."""

    order: str
    reader: BenchmarkReader
    recipe: Recipe
    seed: int
    start: Start | None = None


@dataclass
class Study:
    name: str
    setting: Setting
    orders: Mapping[str, BenchmarkReader]
    known: Registry
    diagnostics: Sequence[str]
    #: Where the model came from, unless it is an `nn.Module`.
    source: dict[str, Any] | None

    def plan(self, recipes: Sequence[Recipe], seeds: Sequence[int]) -> list[Plan]:
        """Every strategy with every seed in every order. The model is pretrained now, if the scenario asks."""
        plans = [
            Plan(order, reader, recipe.with_defaults(reader.options), seed)
            for (order, reader), recipe, seed in product(self.orders.items(), recipes, seeds)
        ]
        self._try_out([plan for plan in plans if plan.seed == seeds[0]])
        if self.setting.pretraining is None and (tasks := plans[0].reader.pretraining()):
            _check_validation_rows(tasks)
            setting = replace(self.setting, model=reviving.headless(self.setting.model))
            run = SequenceRun(setting, TaskSequence(tasks), PRETRAINING, Recipe(PRETRAINING, [], {}), 0)
            key = run.execute(PRETRAINING).checkpoints[-1]
            self.setting = replace(self.setting, model=reviving.after_pretraining(run.learner(), key), pretraining=key)
        return plans

    def plan_from(self, starts: Sequence[tuple[Start, Recipe]]) -> list[Plan]:
        """Each goes on in the scenario's order of the same name, or else in its first."""
        first, out = starts[0][0].checkpoint, self.setting.out
        if first.out.samefile(out) and (out / FILE).exists():
            going_on = {(start.strategy, start.seed) for start, _ in starts}
            if any((run.strategy, run.seed) not in going_on for run in Results.load(out).runs):
                raise UserError(f"{out / FILE} would lose the runs that do not go on. Choose another --out.")
        model = reviving.starting_model(self.setting.model, first, self.known)
        self.setting = replace(self.setting, model=model, pretraining=first.about()["pretraining"])
        plans = []
        for start, recipe in starts:
            order = start.order or next(iter(self.orders))
            reader = self.orders.get(order, next(iter(self.orders.values())))
            plans.append(Plan(order, reader, recipe, start.seed, start))
        self._try_out(plans)
        for doubt in dict.fromkeys(d for p in plans if p.start for d in continuing.doubts(self.sequence(p), p.start)):
            log.warning("%s", doubt)
        ends = [start.checkpoint for start, _ in starts]
        for end in ends + ([Checkpoint(first.out, self.setting.pretraining)] if self.setting.pretraining else []):
            for checkpoint in end.chain():
                checkpoint.copied_to(out)
        return plans

    def sequence(self, plan: Plan) -> TaskSequence:
        sequence = plan.reader.read(plan.recipe.train)
        if plan.start is None:
            return sequence
        return continuing.continued(sequence, plan.start, self.known, numbered_heads=plan.reader.is_ours)

    def run(self, plans: Sequence[Plan]) -> Results:
        """`results.json` is rewritten as each run ends, so an interrupted command leaves those that finished."""
        setting, out = self.setting, self.setting.out
        inspector = LayerInspector(setting.model)
        _warn_of_an_unused_head(setting.model, plans[0].reader.read({}))
        results = Results(self.name, setting.model.name, [], [], {}, {}, [], out, self.source, self.known.files)
        results.planned_runs = len(plans)
        # The list of the runs that this command goes on from must outlast an interruption.
        in_place = any(plan.start and plan.start.checkpoint.out.samefile(out) for plan in plans)
        several_orders, seeded = len({plan.order for plan in plans}) > 1, any(plan.seed for plan in plans)
        try:
            for (order, reader), of_order in groupby(plans, lambda plan: (plan.order, plan.reader)):
                if self.diagnostics:
                    setting = replace(setting, diagnosis=Diagnosis(inspector, self.diagnostics, reader.read({})))
                for plan in of_order:
                    sequence = self.sequence(plan)
                    _describe(results, sequence, setting.model)
                    inherited = [link.key for link in plan.start.checkpoint.chain()] if plan.start else []
                    run = SequenceRun(setting, sequence, order, plan.recipe, plan.seed, inherited)
                    details = [order] * several_orders + [f"seed {plan.seed}"] * seeded
                    run.execute(", ".join([plan.recipe.text, *details]))
                    results.runs.append(run.with_records())
                    if not in_place:
                        results.save()
                if setting.diagnosis:
                    runs = [result for result in results.runs if result.order_name == order]
                    plotted = [result for result in runs if result.seed == runs[0].seed]
                    plots = list(setting.diagnosis.plot(run.untouched, plotted, out, order * several_orders))
                    results.plots += [plot.relative_to(out).as_posix() for plot in plots]
                    setting.tracker.attach([result.mlflow_run_id for result in runs], plots)
        finally:
            if len(results.runs) >= (len(plans) if in_place else 1):
                files = [results.save(), plot_retention(results, out / PLOT)]
                if any(run.samples for run in results.runs):
                    files.append(write_page(out / SAMPLES, results=results))
                setting.tracker.attach([run.mlflow_run_id for run in results.runs], files)
        return results

    def _try_out(self, plans: Sequence[Plan]) -> None:
        """So that a misspelt target, or a task that a strategy cannot learn, is reported before anything trains."""
        for text in dict.fromkeys(plan.recipe.text for plan in plans):
            own = [plan for plan in plans if plan.recipe.text == text]
            sequences = [self.sequence(plan) for plan in own]
            pairs = zip(own, sequences, strict=True)
            tasks = [task for plan, s in pairs for task in s.tasks[len(plan.start.outlines) if plan.start else 0 :]]
            _check_validation_rows(tasks)
            strategies = own[0].recipe.instantiate()
            if any(strategy.selects_weights or hasattr(strategy, "check_task") for strategy in strategies):
                with within(f"strategy {text!r}"):
                    learner = Learner(self.setting.model, strategies, 0, CPU, sequences[0].references)
                    for task in tasks:
                        with within(task.name):
                            learner.check(task)


def _check_validation_rows(tasks: Sequence[Task]) -> None:
    for task in tasks:
        if task.settings.patience and not task.validation:
            raise UserError(
                f"{task.name}: patience stops on validation rows, and it has none. "
                "Name them in data.validation, or hold some training rows out with limit.validation."
            )


def _describe(results: Results, sequence: TaskSequence, model: Pretrained) -> None:
    results.tasks += [task.name for task in sequence.tasks if task.name not in results.tasks]
    results.probes += [probe.name for probe in sequence.probes if probe.name not in results.probes]
    results.score_metrics |= {task.name: task.metrics[0].name for task in sequence.scored}
    results.scales |= {metric.name: metric.scale for task in sequence.scored for metric in task.metrics}
    results.asking |= {task.name: asking for task in sequence.tasks if (asking := asking_of(model, task))}


def _warn_of_an_unused_head(model: Pretrained, sequence: TaskSequence) -> None:
    sharing = [task for task in sequence.scored if task.head == SHARED_HEAD]
    labels = [label for task in sharing for label in task.labels]
    if model.own_head and labels and not any(match_labels(task.labels, model.own_head.labels) for task in sharing):
        log.warning(
            "the model's own head has the labels %s, and the data has none of them (%s). The head keeps its own "
            "and gains the data's; if they mean the same, rename them in id2label in the model's config.json",
            ", ".join(model.own_head.labels[:5]),
            ", ".join(labels[:5]),
        )
