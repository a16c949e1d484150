"""Whether a strategy can do its job in a sequence, which is settled before anything trains."""

from collections.abc import Iterable

from clforget.errors import UserError, within
from clforget.models.base import Pretrained
from clforget.models.torch_module import PlainModel
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.labels import check_matches, match_outputs, some
from clforget.tasks.task import SHARED_HEAD, VALUE, Task
from clforget.training.check_can_act import check_can_act
from clforget.training.learner import Learner
from clforget.training.ops.reference_head import on_shared_head
from clforget.utils.rng import CPU

NEW_HEAD = "start without that head, by model: {id: …, head: new}"


def protected(spec: StrategySpec, sequence: TaskSequence) -> bool | None:
    """See `RunResult.protected`."""
    protecting = [strategy for strategy in spec.instantiate() if strategy.protects]
    if not protecting:
        return None
    return len(sequence.tasks) > 1 or any(strategy.references for strategy in protecting)


def check_plan(model: Pretrained, spec: StrategySpec, sequence: TaskSequence) -> None:
    _check_pretrained_head(model, spec, sequence)
    strategies = spec.instantiate()
    if not any(s.selects_weights or not s.trains_later_tasks or hasattr(s, "check_tasks") for s in strategies):
        return  # it would copy the model for nothing
    try:
        with within(f"strategy {spec.text!r}"):
            check_can_act(Learner(model, strategies, 0, CPU, sequence.references), sequence.tasks)
    except UserError:
        raise
    except (Exception, SystemExit):  # a fault of the plugin's, which then fails its own runs and no others
        return


def _check_pretrained_head(model: Pretrained, spec: StrategySpec, sequence: TaskSequence) -> None:
    """Training a head on some of its labels makes it forget the others, which must not go unseen."""
    head = model.pretrained_head
    tasks, probes = ([t for t in group if t.head == SHARED_HEAD] for group in (sequence.tasks, sequence.probes))
    # A plain module's outputs only say how wide it is, and not that it has learnt them.
    if head is None or head.as_in_format_1 or head.labels == [VALUE] or isinstance(model, PlainModel):
        return
    read = [reference for reference in sequence.references if reference.name in spec.references()]
    references = [shared for reference in read if (shared := on_shared_head(model, reference))]
    check_matches([task.labels for task in [*tasks, *probes, *references]], head.labels, f", or {NEW_HEAD}")

    def labels_of(task: Task) -> list[str]:
        tested = (label for row in task.test for label in task.kind.labels_in(row.target))
        return list(dict.fromkeys([*task.labels, *tested]))

    def outputs(group: Iterable[Task]) -> set[int]:
        return {output for task in group for output in match_outputs(labels_of(task), head.labels).values()}

    if not tasks or not all(task.classes for task in tasks):
        return
    if not (earlier := set(range(len(head.labels))) - outputs(tasks)):
        return
    protecting = [strategy.name for strategy in spec.instantiate() if strategy.protects]
    lacks, remedies = [], []
    if protecting and not earlier & outputs(references):
        lacks.append(f"{protecting[0]} has nothing to protect them from")
        remedies.append("under references, for a strategy that takes protect='NAME'")
    if not earlier & outputs(probes):
        lacks.append("nothing would show that they are forgotten")
        remedies.append("under probes, with head: model")
    if lacks:
        raise UserError(
            f"the head of {model.name} has labels that no task has ({some(head.labels[n] for n in sorted(earlier))}): "
            f"{', and '.join(lacks)}. List rows with those labels {', and others '.join(remedies)}; or make them the "
            f"first task; or resume from the run that learnt them, with --from; or {NEW_HEAD}. "
            "If the data has them under other names, say so with the task's key labels."
        )
