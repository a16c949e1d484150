"""What a task is, and what differs between kinds of task."""

from clforget.tasks.kinds.base import TaskKind
from clforget.tasks.kinds.classification import Classification
from clforget.tasks.kinds.generation import Generation, LanguageModeling
from clforget.tasks.kinds.multiple_choice import MultipleChoice, ZeroShot
from clforget.tasks.kinds.regression import Regression

KINDS: dict[str, TaskKind] = {
    kind.name: kind
    for kind in (
        Classification("text-classification", "text"),
        Regression("text-regression", "text"),
        Generation("text-generation", "text"),
        LanguageModeling("language-modeling", "text"),
        MultipleChoice("multiple-choice", "text"),
        Classification("image-classification", "image"),
        ZeroShot("zero-shot-classification", "image"),
    )
}
