"""Rehearsal of what the model itself would have said.

The base model writes prompts (as in Magpie, Xu et al., 2024) and answers them. Each step adds λ KL(p₀ ‖ p) on a few
of those answers. It is kin to self-synthesised rehearsal (Huang et al., 2024) and to LwF (Li and Hoiem, 2017).
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from clforget import Example, Run, Sampler, Step, Strategy, Task, UserError, hookimpl, option

from . import _prompt_model

#: The rows from which a task's prompts are modelled, and its lengths are taken.
ROWS_READ = 2000
LONGEST_ANSWER = 128
#: The samples from which their usual length is taken.
TYPICAL = 128


class Rehearse(Strategy):
    """Stay near the base model on prompts and answers that it writes itself. It needs no data."""

    name = "rehearse"
    checkpoint_version = 1
    acts_on = "backbone"
    replayable = True

    strength: float = option(1.0, "λ", at_least=0, search=(0.3, 10))
    share: float = option(0.3, "tokens rehearsed, as a share of each batch's", above=0, search=[0.3, 0.6, 1.0])
    every: int = option(2, "rehearse with every so many batches, that much more and that much harder", at_least=1)
    samples: int = option(1024, "the most examples that the base model writes", at_least=0)
    protect: str | None = option(None, "a reference of kind prompts, to rehearse as well")

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def check_task(self, run: Run) -> None:
        run.reference("self")  # which only a model that can write has
        if self.protect and run.reference(self.protect, inputs_only=True).kind.name != "prompts":
            raise UserError(f"it rehearses the base model's own answers, so give {self.protect} the kind prompts.")

    @hookimpl
    def before_task(self, run: Run, task: Task) -> None:
        sampler, settings = Sampler(run, task), task.settings
        batch_tokens = min(settings.batch_size, len(task.train)) * fmean(map(sampler.length, some(task.train)))
        sample_tokens = fmean(map(sampler.length, sampler.self_written(TYPICAL)))
        self.per_batch = max(1, round(self.every * self.share * batch_tokens / sample_tokens))
        batches = settings.epochs * math.ceil(len(task.train) / settings.batch_size)
        batches = settings.updates * settings.accumulate if settings.updates else batches
        draws = self.per_batch * math.ceil(batches / self.every)
        earlier = list(self.state.values())
        sources = [
            sampler.self_written(min(draws, self.samples)),
            run.reference(self.protect).train if self.protect else [],
            [
                example
                for known in earlier
                for example in sampler.answer(
                    _prompt_model.sample(known, math.ceil(min(draws // 2 + 1, self.samples or draws) / len(earlier))),
                    known["answer_tokens"],
                )
            ],
        ]
        self.sources = [source for source in sources if source]
        self.queues: list[list[int]] = [[] for _ in self.sources]
        self.batches = self.drawn = 0

    @hookimpl
    def batch_examples(self, run: Run) -> None:
        self.batches += 1
        if self.sources and self.strength and self.batches % self.every == 0:
            run.bring(self.name, [self.draw() for _ in range(self.per_batch)])

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        if (batch := step.brought(self.name)) is None:
            return None
        divergences = step.forward(batch, dropout=False).divergence_from_teacher()
        return {"rehearse": self.strength * self.every * divergences.mean()}

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        self.sources = []
        if task.uses_pretrained_head:
            sampler, examples = Sampler(run, task), some(task.train)
            prompts = list(map(sampler.prompt_tokens, examples))
            longest = max(sampler.length(e) - len(prompt) + 1 for e, prompt in zip(examples, prompts, strict=True))
            self.state[task.name] = _prompt_model.fit(prompts) | {"answer_tokens": min(longest, LONGEST_ANSWER)}

    def draw(self) -> Example:
        """The sources take turns, and each goes through all of its examples before it repeats one."""
        turn, self.drawn = self.drawn % len(self.sources), self.drawn + 1
        if not self.queues[turn]:
            self.queues[turn] = torch.randperm(len(self.sources[turn])).tolist()
        return self.sources[turn][self.queues[turn].pop()]


def some(examples: Sequence[Example]) -> Sequence[Example]:
    return examples[:: math.ceil(len(examples) / ROWS_READ)]


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Rehearse)
