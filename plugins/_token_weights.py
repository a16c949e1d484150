"""What the strategies that weigh each token's loss share."""

from clforget import Task, UserError


def check_has_one_answer(task: Task) -> None:
    if not (task.classes or task.uses_pretrained_head or task.kind.labels_tokens) or task.kind.compares_examples:
        raise UserError(f"it weighs a choice among tokens or classes, and {task.kind.name} makes none.")
