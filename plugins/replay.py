"""Experience replay (Chaudhry et al., 2019): each batch gains a few examples from a class-balanced buffer."""

from collections.abc import Callable, Sequence

from clforget import Example, Run, Strategy, hookimpl, option

from ._memory import Remembering


class Replay(Remembering):
    """Keep a few examples of earlier tasks, and mix them into each batch."""

    name = "replay"
    checkpoint_version = 1
    replayable = True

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
        return [*examples, *self.recalled(self.per_batch)]


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Replay)
