"""Entropy-adaptive fine-tuning (Diao et al., 2026).

A target token's loss is sg(H / 3) ℓ, where H is the entropy of the 20 largest logits, renormalised, and sg stops the
gradient. 3 is about log 20, the most that H can be. So a token that the model is sure of teaches it little.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from clforget import Step, Strategy, Task, hookimpl

from ._token_weights import check_has_one_answer

LIKELIEST, MOST_ENTROPY = 20, 3.0


class EAFT(Strategy):
    """Learn little where the model is already sure of an answer, whether or not that is the target."""

    name = "eaft"
    checkpoint_version = 1
    replayable = True

    @hookimpl
    def check_task(self, task: Task) -> None:
        check_has_one_answer(task)

    @hookimpl
    @torch.no_grad()
    def loss_weights(self, step: Step) -> Tensor:
        return step.output.map_logits(entropy) / MOST_ENTROPY


def entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.special.entr(logits.topk(min(LIKELIEST, logits.shape[1])).values.softmax(1)).sum(1)


@hookimpl
def register_strategies(register: Callable[[type[Strategy]], None]) -> None:
    register(EAFT)
