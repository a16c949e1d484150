"""What the strategies share that treat a shared head's old outputs otherwise than its new ones."""

from typing import Any

from clforget import Run


def old_outputs(run: Run) -> list[bool]:
    """For each output of the current task's head, whether an earlier task has it or the model came with it."""
    head: Any = run.head(run.tasks[-1])
    learnt = {output for earlier in run.tasks[:-1] for output in run.outputs(earlier)}
    return [output in learnt or output < head.came_with for output in range(len(head.labels))]
