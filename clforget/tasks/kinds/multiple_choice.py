"""Kinds in which the model's own head ranks answers that are given as text."""

import torch
from torch import Tensor

from clforget.tasks.kinds.classification import Classification

CHOICE_HEAD = "choices"
#: The logit of a choice that an example lacks.
ABSENT = torch.finfo(torch.float32).min


def uniform_over_present(logits: Tensor) -> Tensor:
    present = logits > ABSENT
    return -logits.log_softmax(-1).where(present, 0).sum(-1) / present.sum(-1)


class MultipleChoice(Classification):
    """A choice's logit is its log-likelihood after the prompt."""

    has_labels = False
    prompted = True
    forms = ("label",)

    def own_head(self, task: str) -> str:
        return CHOICE_HEAD

    def uniform_losses(self, logits: Tensor) -> Tensor:
        return uniform_over_present(logits)


class ZeroShot(Classification):
    """A label's logit is the similarity of its prompt to the image."""

    def own_head(self, task: str) -> str:
        return f"prompts of {task}"
