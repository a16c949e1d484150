"""The classes of a scenario's shared head, worked out without loading any weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from clforget.errors import UserError
from clforget.scenario.schema import Scenario
from clforget.tasks.labels import match_labels

if TYPE_CHECKING:
    from clforget.scenario.prepare import Prepared, TaskData


def base_labels(scenario: Scenario) -> list[str]:
    """Those of the classifier that the shared head starts from, if there is one and the model can be had."""
    if scenario.heads != "shared" or scenario.model.head == "new" or scenario.pretraining:
        return []
    import transformers

    from clforget.models.loading.hub_files import from_pretrained, loading

    try:
        with loading(scenario.model_source):
            config = from_pretrained(transformers.AutoConfig, scenario.model_source, scenario.model.revision)
    except UserError:
        return []
    whole = ("ForSequenceClassification", "ForImageClassification")
    classifier = "ForTokenClassification" if scenario.labels_tokens else whole
    classifies = any(name.endswith(classifier) for name in config.architectures or ())
    return [config.id2label[output] for output in range(config.num_labels)] if classifies else []


def sharers(prepared: Prepared) -> list[TaskData]:
    """The entries that the shared head is trained on."""
    if prepared.scenario.heads != "shared":
        return []
    return [
        task
        for task in [*prepared.pretraining, *prepared.tasks]
        if task.labels and not task.config.uses_pretrained_head
    ]


def shared_classes(prepared: Prepared) -> list[dict[str, Any]]:
    """Each class's `label`, whether the `base` model came with it, and the `tasks` that have it."""
    if not (tasks := sharers(prepared)):
        return []
    labels = base_labels(prepared.scenario)
    classes: list[dict[str, Any]] = [{"label": label, "base": True, "tasks": []} for label in labels]
    for task in tasks:
        outputs = match_labels(task.labels, labels)
        for label in task.labels:
            if label not in outputs:
                outputs[label] = len(labels)
                labels.append(label)
                classes.append({"label": label, "base": False, "tasks": []})
            classes[outputs[label]]["tasks"].append(task.name)
    return classes
