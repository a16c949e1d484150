"""The strategies at their defaults on the bundled `text-sequence`, beside `joint` tuned on its validation rows."""

from typing import Any

from record import Record, spread, table
from recorded_runs import by_strategy, metric, study, tuned

from clforget import Example, Run, Strategy, hookimpl

BOUNDS = [f"joint_at_end+train(lr={lr})" for lr in ("2e-4", "4e-4", "8e-4")]
STRATEGIES = [
    *("nullspace", "mas", "ewc", "lwf", "replay", "coai"),
    *("lora", "vefa", "isolated", "frozen", "naive+train(lr=5e-5)", "naive"),
]
COLUMNS = ("average", "learning", "forgetting")


class JointAtEnd(Strategy):
    """Ends with the weights of `joint`, which starts again at every task, in less than half its time."""

    name = "joint_at_end"

    tasks: int = 4

    @hookimpl
    def task_examples(self, run: Run) -> list[Example]:
        return [example for task in run.tasks for example in task.train] if len(run.tasks) == self.tasks else []


def tables(record: Record) -> dict[str, str]:
    options: dict[str, Any] = {"overrides": {"probes": []}, "plugins": [JointAtEnd]}
    bound = tuned(record, "joint", "text-sequence", BOUNDS, **options)
    rows = [[f"`{bound[0].strategy.replace(JointAtEnd.name, 'joint')}`", spread(metric(bound, "average")), "", ""]]
    found = by_strategy(study(record, "defaults", "text-sequence", strategies=STRATEGIES, **options))
    for strategy, runs in sorted(found.items(), key=lambda item: -sum(metric(item[1], "average"))):
        rows.append([f"`{strategy}`", *(spread(metric(runs, name)) for name in COLUMNS)])
    return {"separate-tasks": f"{table(['Accuracy, %', *map(str.title, COLUMNS)], rows)}\n\n{record.provenance()}"}
