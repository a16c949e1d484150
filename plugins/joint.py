"""Joint training, the usual upper bound. Its cost grows with the square of the number of tasks."""

from collections.abc import Callable, Sequence

from clforget import Example, Run, Strategy, hookimpl


class Joint(Strategy):
    """At each task, start again from the base model and train on all tasks so far."""

    name = "joint"
    checkpoint_version = 1
    protects = True
    replayable = True
    resets_weights = True
    rereads_tasks = True

    @hookimpl
    def before_task(self, run: Run) -> None:
        run.restart()

    @hookimpl
    def task_examples(self, run: Run, examples: Sequence[Example]) -> list[Example]:
        return [*(example for earlier in run.tasks[:-1] for example in earlier.train), *examples]


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Joint)
