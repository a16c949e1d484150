"""Experience replay (Chaudhry et al., 2019): each batch gains a few examples from a class-balanced buffer.

Heads get equal shares of the buffer, and a head's labels share its part equally. With one head and many classes, make
`per_batch` as large as the batch.
"""

from collections.abc import Callable, Sequence

from clforget import Example, ReplayBuffer, Run, Strategy, Task, hookimpl, option


class Replay(Strategy):
    """Keep a few examples of earlier tasks, and mix them into each batch."""

    name = "replay"
    checkpoint_version = 1
    protects = True
    keeps_examples = True
    replayable = True
    shardable = True

    size: int = option(500, "examples kept, over all tasks", at_least=1)
    per_batch: int = option(8, "kept examples added to each batch", at_least=0, search=[4, 8, 16])
    protect: str | None = option(None, "a reference set, treated as a task that came first")

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def before_task(self, run: Run) -> None:
        if self.protect and len(run.tasks) == 1:
            self.after_task(run.reference(self.protect))

    @hookimpl
    def batch_examples(self, examples: Sequence[Example]) -> list[Example]:
        return [*examples, *ReplayBuffer(self.state).sample(self.per_batch)]

    @hookimpl
    def after_task(self, task: Task) -> None:
        ReplayBuffer(self.state).add(task.train, self.size)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Replay)
