"""Whether a strategy can do its job in a sequence, which is settled before anything trains."""

import logging

from clforget.models.pretrained import Pretrained
from clforget.recipe import Recipe
from clforget.scenario.experiences import TaskSequence
from clforget.tasks.labels import match_labels
from clforget.tasks.task import SHARED_HEAD

log = logging.getLogger(__name__)


def protected(recipe: Recipe, sequence: TaskSequence) -> bool | None:
    """See `RunResult.protected`."""
    return None


def check_plan(model: Pretrained, recipe: Recipe, sequence: TaskSequence) -> None:
    sharing = [task for task in sequence.scored if task.head == SHARED_HEAD]
    labels = [label for task in sharing for label in task.labels]
    if model.own_head and labels and not any(match_labels(task.labels, model.own_head.labels) for task in sharing):
        log.warning(
            "the model's own head has the labels %s, and the data has none of them (%s). The head keeps its own "
            "and gains the data's; if they mean the same, rename them in id2label in the model's config.json",
            ", ".join(model.own_head.labels[:5]),
            ", ".join(labels[:5]),
        )
