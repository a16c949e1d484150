"""Rehearsal of what the model itself would have said.

The base model writes prompts (as in Magpie, Xu et al., 2024) and answers them. Each step adds λ KL(p₀ ‖ p) on a few
of those answers. It is kin to self-synthesised rehearsal (Huang et al., 2024) and to LwF (Li and Hoiem, 2017).

A chat model is given its template up to the start of the user's turn, and half of the prompts get an English first
word. The KL is over the base model's 64 likeliest tokens and one bucket for the rest, so training holds no second
model. For an earlier generative task it keeps the template, and each run of three tokens that three different prompts
share, and draws new prompts from those. A task that has a head of its own is not kept; join `lwf` for that.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from clforget import Example, Run, Sampler, Step, Strategy, Task, UserError, hookimpl, option

from . import _prompt_model

#: The rows from which a task's prompts are modelled, and its lengths are taken.
ROWS_READ = 2000
#: Of the examples that stand for an earlier task.
MOST_OF_A_TASK, LONGEST_ANSWER = 256, 128
#: The samples from which their usual length is taken.
TYPICAL = 128


class Rehearse(Strategy):
    """Stay near the base model on prompts and answers that it writes itself. It needs no data."""

    name = "rehearse"
    checkpoint_version = 1
    acts_on = "backbone"
    replayable = True
    shardable = True

    strength: float = option(3.0, "λ", at_least=0, search=(0.3, 10))
    share: float = option(0.3, "tokens rehearsed, as a share of each batch's", above=0, search=[0.3, 0.6, 1.0])
    every: int = option(2, "rehearse with every so many batches, that much more and that much harder", at_least=1)
    samples: int = option(1024, "the most examples that the base model writes", at_least=0)
    protect: str | None = option(None, "a reference of kind prompts, to rehearse as well")
    keep_tasks: bool = option(True, "note what each task's prompts have in common, to rehearse it in later ones")

    @property
    def keeps_examples(self) -> bool:  # type: ignore[override]
        """It keeps no row, but a phrase that many rows share may be confidential too."""
        return self.keep_tasks or bool(self.protect)

    @property
    def references(self) -> list[str]:
        return [self.protect] if self.protect else []

    @hookimpl
    def check_task(self, run: Run) -> None:
        run.reference("self")  # which only a model that can write has
        if self.protect and run.reference(self.protect, inputs_only=True).kind.name != "prompts":
            raise UserError(f"it rehearses the base model's own answers, so give {self.protect} the kind prompts.")

    @hookimpl
    def task_examples(self, run: Run, task: Task, examples: Sequence[Example]) -> None:
        """Not in `before_task`, which an export may call again when the rows are gone."""
        self.sources: list[dict[str, Any]] = []
        self.batches = 0
        if not examples or not self.strength:
            return
        sampler, settings = Sampler(run, task), task.settings
        batches = settings.epochs * math.ceil(len(examples) / settings.batch_size)
        turns = math.ceil((settings.updates * settings.accumulate if settings.updates else batches) / self.every)

        def length(examples: Sequence[Example]) -> float:
            return fmean(map(sampler.length, some(examples)))

        def at_a_turn(length_of_one: float) -> int:
            return max(1, round(tokens / length_of_one))

        tokens = self.every * self.share * min(settings.batch_size, len(examples)) * length(examples)
        wanted = turns * at_a_turn(length(sampler.self_written(TYPICAL))) if self.samples else 0
        own, earlier = sampler.self_written(min(wanted, self.samples)), []
        for known in self.state.values():
            count = min(math.ceil(turns * at_a_turn(known["length"]) / len(self.state)), MOST_OF_A_TASK)
            earlier += sampler.answer(_prompt_model.sample(known, count), known["answer_tokens"])
        for source in filter(None, [own, run.reference(self.protect).train if self.protect else [], earlier]):
            self.sources.append({"examples": source, "count": at_a_turn(length(source)), "queue": []})

    @hookimpl
    def batch_examples(self, run: Run) -> None:
        """The sources take turns."""
        self.batches += 1
        if self.sources and self.batches % self.every == 0:
            source = self.sources[self.batches // self.every % len(self.sources)]
            run.bring(self.name, [draw(source) for _ in range(source["count"])])

    @hookimpl
    def extra_loss(self, step: Step) -> dict[str, Tensor] | None:
        if (batch := step.brought(self.name)) is None:
            return None
        return {"rehearse": self.strength * self.every * step.forward(batch).divergence_from_teacher().mean()}

    @hookimpl
    def after_task(self, run: Run, task: Task) -> None:
        self.sources = []
        if self.keep_tasks and task.uses_pretrained_head:
            sampler, examples = Sampler(run, task), some(task.train)
            prompts = list(map(sampler.prompt_tokens, examples))
            lengths = list(map(sampler.length, examples))
            longest = max(length - len(prompt) + 1 for length, prompt in zip(lengths, prompts, strict=True))
            sizes = {"length": fmean(lengths), "answer_tokens": min(longest, LONGEST_ANSWER)}
            self.state[task.name] = _prompt_model.fit(prompts) | sizes


def draw(source: dict[str, Any]) -> Example:
    """It goes through all of its examples before it repeats one."""
    source["queue"] = source["queue"] or torch.randperm(len(source["examples"])).tolist()
    return source["examples"][source["queue"].pop()]


def some(examples: Sequence[Example]) -> Sequence[Example]:
    return examples[:: math.ceil(len(examples) / ROWS_READ)]


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(Rehearse)
