"""What a task is, and what differs between kinds of task."""

from clforget.tasks.classification import Classification
from clforget.tasks.kind import TaskKind
from clforget.tasks.regression import Regression

KINDS: dict[str, TaskKind] = {
    kind.name: kind
    for kind in (
        Classification("text-classification", "text"),
        Regression("text-regression", "text"),
        Classification("image-classification", "image"),
    )
}
