"""Kinds that the model's own head answers token by token. Their logits have a row for each target token."""

from typing import ClassVar

from clforget.tasks.kinds.base import Form
from clforget.tasks.kinds.classification import Classification

TOKEN_HEAD = "tokens"


class LanguageModeling(Classification):
    has_labels = False
    per_token = True
    default_metric = "perplexity"
    forms: ClassVar[tuple[Form, ...]] = ("likelihood",)

    def own_head(self, task: str) -> str:
        return TOKEN_HEAD


class Generation(LanguageModeling):
    prompted = True
    default_metric = "rouge_l"
    forms = ("text", "likelihood")
