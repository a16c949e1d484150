"""Learning without forgetting (Li and Hoiem, 2017).

On the new task's inputs, the loss gains λ T² KL(p_previous ‖ p) for each earlier head, over the labels that it has
learnt. Both are at temperature T, and T² keeps the gradient's size free of it (Hinton et al., 2015).

No phase warms up the new head. For embeddings it holds each vector near the previous model's. It reads no input of a
reference that has a head. Avalanche's loss has no T².
"""

import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from clforget import Example, Output, Run, Step, Strategy, Task, hookimpl, option


class LwF(Strategy):
    """Keep the earlier heads' answers to the new inputs as the previous model gave them."""

    name = "lwf"
    checkpoint_version = 1
    protects = True
    acts_on = "shared"
    replayable = True
    anchored = True

    strength: float = option(1.0, "λ", at_least=0, search=(0.1, 30))
    temperature: float = option(2.0, "T", above=0)
    protect: str | None = option(None, "a reference set, treated as a task that came first")
    ask_own_head: bool = option(
        True, "keep the model's pre-trained head during tasks that have another, at a further pass"
    )

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def before_task(self, run: Run, task: Task) -> None:
        earlier = self.earlier(run)
        self.teacher = run.snapshot() if earlier else {}
        self.own_head_was_used = any(run.head(old) is None for old in earlier)
        self.heads = []
        for old in {old.head: old for old in earlier}.values():
            if (head := run.head(old)) is not None:
                learnt = sorted(
                    {output for other in earlier if other.head == old.head for output in run.outputs(other)}
                )
                self.heads.append((old.kind, head, copy.deepcopy(head), torch.tensor(learnt, device=run.device)))

    @hookimpl
    def batch_examples(self, run: Run, examples: Sequence[Example]) -> None:
        """A task with a head of its own asks the model's nothing, so its inputs are put to that one apart."""
        if self.ask_own_head and self.own_head_was_used and run.head(run.tasks[-1]) is not None:
            inputs = [example for example in examples if run.head(example.task) is not None]
            asking = {old.class_prompts: old for old in self.earlier(run) if run.head(old) is None}
            run.bring(self.name, [asked for old in asking.values() for asked in run.for_own_head(inputs, old)])

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        if not self.heads and not self.own_head_was_used:
            return None
        with torch.no_grad():
            previous = step.forward(weights=self.teacher, dropout=False)
        divergence = torch.stack(list(self.divergences(step.output, previous))).sum(0).mean()
        if (asked := step.brought(self.name)) is not None:
            with torch.no_grad():
                previous = step.forward(asked, weights=self.teacher, dropout=False)
            divergence = divergence + step.forward(asked).divergence_from(previous, temperature=self.temperature).mean()
        return {"lwf": self.strength * self.temperature**2 * divergence}

    def earlier(self, run: Run) -> list[Task]:
        return [*map(run.reference, self.references), *run.tasks[:-1]]

    def divergences(self, now: Output, previous: Output) -> Iterator[Tensor]:
        for kind, head, previous_head, learnt in self.heads:
            logits, taught = head(now.read_by(kind)), previous_head(previous.read_by(kind)).detach()
            rows = kind.divergence(logits[:, learnt] / self.temperature, taught[:, learnt] / self.temperature)
            yield now.example_means(kind, rows)
        if self.own_head_was_used:  # it answers only where it is asked: at target tokens, choices or prompts
            yield now.divergence_from(previous, temperature=self.temperature) * now.from_own_head


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(LwF)
