"""The kinds of task, one to a module. `base` says what a kind decides."""

from clforget.kinds.base import TaskKind
from clforget.kinds.classification import Classification
from clforget.kinds.embedding import TextEmbedding
from clforget.kinds.generation import Generation
from clforget.kinds.language_modeling import LanguageModeling
from clforget.kinds.lm_eval import LmEval
from clforget.kinds.multi_label import MultiLabelClassification
from clforget.kinds.multiple_choice import MultipleChoice
from clforget.kinds.prompts import Prompts
from clforget.kinds.regression import Regression
from clforget.kinds.token_classification import TokenClassification
from clforget.kinds.zero_shot import ZeroShot

__all__ = [
    "KINDS",
    "TASK_KINDS",
    "Classification",
    "Generation",
    "LanguageModeling",
    "MultiLabelClassification",
    "MultipleChoice",
    "Regression",
    "TextEmbedding",
    "TokenClassification",
    "ZeroShot",
]

KINDS: dict[str, TaskKind] = {
    kind.name: kind
    for kind in (
        Classification("text-classification", "text"),
        Regression("text-regression", "text"),
        Generation("text-generation", "text"),
        LanguageModeling("language-modeling", "text"),
        MultipleChoice("multiple-choice", "text"),
        MultiLabelClassification("multi-label-classification", "text"),
        TokenClassification("token-classification", "text"),
        TextEmbedding("text-embedding", "text"),
        Prompts("prompts", "text"),
        LmEval("lm-eval", "text"),
        Classification("image-classification", "image"),
        ZeroShot("zero-shot-classification", "image"),
    )
}
#: Those that can be learnt.
TASK_KINDS = [name for name, kind in KINDS.items() if kind.has_targets]
