"""Which of a head's outputs stands for which of a task's labels. Nothing is guessed: only numbers go by position."""

import re
from collections.abc import Iterator, Mapping, Sequence

from clforget.scenario.prepare import TaskData
from clforget.tasks.labels import match_labels, number_of, some


def outputs_for(
    labels: Sequence[str], outputs: Sequence[str], data: TaskData, base_names: Mapping[str, str]
) -> dict[str, int]:
    """Each label's output. `base_names` are what the base model's head calls the labels.

    The head may have more labels than the task, or fewer. If both have some left over, those may be the same classes
    under other names, so nothing is matched.
    """
    for names in _namings(labels, outputs, data, base_names):
        spelt = [_plain(names.get(label, label)) for label in labels]
        found = match_labels(spelt, [_plain(output) for output in outputs])
        if len(set(found.values())) == min(len(labels), len(outputs)):
            return {label: found[name] for label, name in zip(labels, spelt, strict=True) if name in found}
    return {}


def are_unnamed(outputs: Sequence[str]) -> bool:
    return all(re.fullmatch(r"LABEL_\d+", name) for name in outputs)


def how_to_map(model: str, labels: Sequence[str], outputs: Sequence[str]) -> str:
    return (
        f"the head of {model} has the labels {some(outputs)}, and the data has {some(labels)}. If those are the same "
        f"classes, say which is which with the task's key labels, as in labels: {{{labels[0]}: {outputs[0]}, …}}."
    )


def _namings(
    labels: Sequence[str], outputs: Sequence[str], data: TaskData, base_names: Mapping[str, str]
) -> Iterator[Mapping[str, str]]:
    """Other names that the labels are known by, from the surest down."""
    yield {}
    mapping = data.config.labels
    if len(set(mapping.values())) == len(mapping):  # it may be meant for the other model's head
        yield {new: old for old, new in mapping.items()}
    yield base_names
    table = data.splits["test"].table
    declared = table.class_names.get(table.find(data.config.target), ())
    if len(declared) == len(outputs):  # the data holds these numbers, and the names are only its notes on them
        yield {name: str(number) for number, name in enumerate(declared)}
    numbers = [str(number) for number in range(len(outputs))]
    if set(labels) == set(numbers):
        yield dict(zip(numbers, outputs, strict=True))


def _plain(name: str) -> str:
    """`3` and `LABEL_3` are one name."""
    return name if (number := number_of(name)) is None else str(number)
