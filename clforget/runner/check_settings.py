"""Settings that a run would ignore or break, which are refused before anything trains."""

from collections.abc import Sequence

from clforget.errors import UserError
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.tasks.task import Task
from clforget.training.learner import Learner

KEEPS_EXAMPLES = (
    "it stores training examples, or parts of them, in its checkpoints, which examples: none forbids. "
    "Choose another strategy, or turn that off, as with rehearse(keep_tasks=False)."
)


def check_validation_rows(tasks: Sequence[Task]) -> None:
    for task in tasks:
        if task.settings.patience and not task.validation:
            raise UserError(
                f"{task.name}: patience stops on validation rows, and it has none. "
                "Name them in data.validation, or hold some training rows out with limit.validation."
            )


def check_own_settings(spec: StrategySpec, tasks: Sequence[Task]) -> None:
    """A scenario's settings serve many strategies, but those in a strategy's text are meant for it."""
    if spec.train.get("momentum") and all(task.settings.optimizer != "sgd" for task in tasks):
        raise UserError("momentum is for sgd, and would be ignored. Add optimizer='sgd', or remove it.")
    if "epochs" in spec.train and all(task.settings.updates for task in tasks):
        raise UserError("updates takes the place of epochs, which would be ignored. Set updates, or updates=None too.")
    if all(task.uses_pretrained_head for task in tasks):
        for key in sorted(spec.train.keys() & {"head_lr", "head_weight_decay"}):
            raise UserError(
                f"{key} would be ignored: no task has a new head, and the model's own trains with the rest."
            )


def check_own_rates(spec: StrategySpec, learner: Learner, task: Task, *, covers_head: bool) -> None:
    """With `covers_head`, as for a plain module, `lr` is the head's rate too."""
    rates = learner.learning_rates(task)
    if "backbone" in rates or (covers_head and "adapter" not in rates):
        return
    for key in sorted(spec.train.keys() & {"lr", "weight_decay"}):
        value, own = spec.train[key], [part.name for part in learner.strategies if hasattr(part, key)]
        spelling = f"{own[0]}({key}={value})" if own else f"train(head_{key}={value}) for the heads"
        raise UserError(f"train({key}=…) is for the model's own weights, and would be ignored. Write {spelling}.")
