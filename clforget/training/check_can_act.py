"""Refusing a strategy that could never act, and whose scores would be another method's under its name."""

from collections.abc import Sequence

from clforget.errors import UserError
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.training.learner import Learner


def check_can_act(learner: Learner, tasks: Sequence[Task]) -> None:
    """`learner` has not begun any of `tasks`."""
    strategies = learner.strategies
    learner.check_tasks(tasks)
    for first_only in (strategy for strategy in strategies if not strategy.trains_later_tasks):
        for other in strategies:
            if other.protects and other is not first_only and not other.references:
                raise UserError(
                    f"{other.name} acts while later tasks train, and under {first_only.name} none does. Keep one."
                )
    # One with further hooks may add weights, or thaw them, as it goes.
    freezing = next((strategy for strategy in strategies if strategy.selects_weights and not strategy.needs_loop), None)
    towers = tuple(f"backbone.{path}." for path in learner.network.pretrained.towers)  # which no text reaches
    if freezing is None or any(not name.startswith(towers) for name in learner.run.trainable(head=False)):
        return
    remedy = f"Put an adapter, such as lora, in the place of {freezing.name}"
    if all(task.uses_pretrained_head for task in tasks) and not list(learner.network.auxiliary.parameters()):
        raise UserError(
            f"nothing would train: in {tasks[0].kind.name} the pre-trained head answers, and {freezing.name} freezes "
            f"it. {remedy}. Every run has the scores of the base model."
        )
    if freezing.acts_on == "backbone":
        raise UserError(f"the tasks reach none of the weights that {freezing.name} trains. {remedy}.")
    shares_a_head = any(task.head == SHARED_HEAD for task in tasks)
    for strategy in strategies:
        if strategy.acts_on == "backbone" or (strategy.acts_on == "shared" and not shares_a_head):
            weights = "the backbone's weights" if strategy.acts_on == "backbone" else "the weights that tasks share"
            raise UserError(
                f"{strategy.name} acts on {weights}, and under {freezing.name} none of those train. "
                f"{remedy}, or leave {strategy.name} out."
            )
