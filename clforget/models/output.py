"""A forward pass, as the loop and the strategies see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from clforget.errors import UserError
from clforget.models.chunked_logits import Logits, map_rows, whole
from clforget.tasks.task import ABSENT, TEACHER_LOGITS, TEACHER_TOKENS, Batch, is_pretrained_head

if TYPE_CHECKING:
    from clforget.kinds.base import TaskKind


def sums_by(owners: Tensor, rows: Tensor, count: int) -> Tensor:
    """The sum of the rows of each of `count` owners. Any further owner's are dropped."""
    return rows.new_zeros(count + 1, *rows.shape[1:]).index_add(0, owners.clamp_max(count), rows)[:count]


def with_rest(logits: Tensor, tokens: Tensor) -> Tensor:
    """The logits of each row's `tokens`, and then one that stands for all of its other tokens."""
    rest = logits.scatter(1, tokens, ABSENT).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, tokens), rest], 1).clamp_min(ABSENT)


class HeadOutput(NamedTuple):
    """One head's logits for a whole batch."""

    kind: TaskKind
    logits: Logits
    #: Among the batch's heads.
    position: int
    #: Each row's example, unless a row is an example.
    logit_examples: Tensor | None


@dataclass(frozen=True)
class Output:
    """It has one entry an example, but in generation `logits` and `targets` have one for each target token.

    In a batch that mixes tasks, every head answers every example and masks pick the answers that count.
    Shapes then depend on no value, which a replayed step needs.
    """

    batch: Batch
    #: What the head reads; in generation, its mean over the target.
    representation: Tensor
    _answers: list[HeadOutput]
    #: The last hidden state at each token that has a target, if the model reads texts.
    token_states: Tensor | None = None
    #: A factor for the loss of each row of `logits`.
    _row_weights: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        """Each example's logits from its own head. Narrower heads are filled up with the lowest float."""
        if len(self._answers) == 1:
            return whole(self._answers[0].logits)
        if any(answer.logit_examples is not None for answer in self._answers):
            raise RuntimeError("this batch mixes tokens with labels, so use its losses or divergence_from")
        width = max(whole(answer.logits).shape[1] for answer in self._answers)
        logits = self.representation.new_full((len(self.batch), width), ABSENT)
        for answer in self._answers:
            own, owns = whole(answer.logits), self.batch.head_index == answer.position
            logits[:, : own.shape[1]] = own.where(owns[:, None], logits[:, : own.shape[1]])
        return logits

    @property
    def targets(self) -> Tensor:
        """The right answer to each row of `logits`."""
        return self._targets(self._answers[0]) if len(self._answers) == 1 else self.batch.targets

    @property
    def is_answer(self) -> Tensor:
        """For each row of `logits`, whether it counts. A replayed step has rows that only fill up its target tokens."""
        if (owners := self._answers[0].logit_examples) is None:
            return torch.ones_like(self.batch.head_index, dtype=torch.bool)
        return owners < self.batch.local_examples

    @property
    def example_index(self) -> Tensor:
        """For each row of `logits`, the position of its example in the batch."""
        return self._examples_of(self._answers[0])

    @property
    def losses(self) -> Tensor:
        """In generation, an example's loss is the mean over its target tokens."""
        return self._pick([self._losses(answer) for answer in self._answers])

    @property
    def loss(self) -> Tensor:
        """The mean over examples or, in generation, over all of the batch's target tokens."""
        return (
            self.losses.mean()
            if self.batch.example_weights is None
            else (self.losses * self.batch.example_weights).sum()
        )

    @property
    def log_likelihoods(self) -> Tensor:
        """log p(target | input) of each example, summed over its target tokens, without label smoothing."""
        return self._pick(
            [self._sums(a, map_rows(a.kind.log_likelihood, a.logits, self._targets(a))) for a in self._answers],
        )

    def read_by(self, kind: TaskKind) -> Tensor:
        """What a new head for `kind` reads: a row for each example or, if it labels tokens, for each token."""
        return self.token_states if kind.labels_tokens and self.token_states is not None else self.representation

    def example_means(self, kind: TaskKind, rows: Tensor) -> Tensor:
        """From a value for each row of `read_by(kind)`, one for each example."""
        return self._means(HeadOutput(kind, rows, 0, kind.logit_examples(self.batch)), rows)

    def map_logits(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`function(logits, targets)`, which gives one value a row. A large vocabulary's logits are made in chunks."""
        return map_rows(function, self._answers[0].logits if len(self._answers) == 1 else self.logits, self.targets)

    def divergence_from(self, reference: Output, *, temperature: float = 1.0, detach: bool = True) -> Tensor:
        """Each example's KL(reference ‖ this). With `detach`, no gradient passes through the reference."""
        by_head = []
        for answer, other in zip(self._answers, reference._answers, strict=True):
            divergence = partial(_divergence, answer.kind, temperature)
            rows = map_rows(divergence, answer.logits, other.logits.detach() if detach else other.logits)
            by_head.append(self._means(answer, rows))
        return self._pick(by_head)

    def divergence_from_teacher(self) -> Tensor:
        """Each example's KL from the model that wrote it, a token. For a batch of a `Sampler`'s examples."""
        if TEACHER_TOKENS not in (inputs := self.batch.inputs):
            raise UserError("this batch has examples that no Sampler wrote, and those have no teacher.")
        (answer,) = self._answers

        def divergence(logits: Tensor, likeliest: Tensor, teacher: Tensor) -> Tensor:
            return answer.kind.divergence(with_rest(logits, likeliest), teacher)

        return self._means(answer, map_rows(divergence, answer.logits, inputs[TEACHER_TOKENS], inputs[TEACHER_LOGITS]))

    @property
    def from_own_head(self) -> Tensor:
        """For each example, whether the model's pre-trained head answers it, as in generation."""
        own = [position for position, (name, _) in enumerate(self.batch.heads) if is_pretrained_head(name)]
        return torch.stack([self.batch.head_index == position for position in [-1, *own]]).any(0)

    def _with_logits(self, logits: Tensor) -> Output:
        logits = logits.clamp_min(ABSENT)  # −inf would make a divergence NaN
        answers = [own._replace(logits=logits[:, : whole(own.logits).shape[1]]) for own in self._answers]
        return replace(self, _answers=answers)

    def _weighted(self, weights: Tensor) -> Output:
        return replace(self, _row_weights=weights if self._row_weights is None else self._row_weights * weights)

    def _examples_of(self, answer: HeadOutput) -> Tensor:
        batch = self.batch
        if (owners := answer.logit_examples) is None:
            return torch.arange(len(batch), device=batch.targets.device)
        return batch.positions_of(owners)

    def _targets(self, answer: HeadOutput) -> Tensor:
        return answer.kind.logit_targets(self.batch, self.batch.targets_for(answer.position))

    def _losses(self, answer: HeadOutput) -> Tensor:
        kind, smoothing = answer.kind, self.batch.smoothing
        if smoothing is None:
            rows = map_rows(kind.losses, answer.logits, self._targets(answer))
        else:

            def smoothed(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
                return kind.losses(logits, targets).lerp(kind.uniform_losses(logits, targets), shares)

            rows = map_rows(smoothed, answer.logits, self._targets(answer), smoothing[self._examples_of(answer)])
        return self._means(answer, rows if self._row_weights is None else rows * self._row_weights)

    def _sums(self, answer: HeadOutput, rows: Tensor) -> Tensor:
        if answer.logit_examples is None:
            return rows
        return self.batch.all_gather(sums_by(answer.logit_examples, rows, self.batch.local_examples))

    def _means(self, answer: HeadOutput, rows: Tensor) -> Tensor:
        if answer.logit_examples is None:
            return rows
        return self._sums(answer, rows) / self._sums(answer, torch.ones_like(rows)).clamp_min(1)

    def _pick(self, by_head: list[Tensor]) -> Tensor:
        return torch.stack(by_head).gather(0, self.batch.head_index[None])[0]


def _divergence(kind: TaskKind, temperature: float, *logits: Tensor) -> Tensor:
    if temperature != 1:  # the logit of an absent choice must not overflow
        logits = tuple((part / temperature).clamp_min(ABSENT) for part in logits)
    return kind.divergence(*logits)
