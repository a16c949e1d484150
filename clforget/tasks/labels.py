"""When two spellings are the same name, and which output of a head a label is."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from clforget.errors import UserError

FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9][0-9]*))(?:\.0+)?")


def fold(name: str) -> str:
    """`name` without its differences of letter case, spacing, width and Unicode form."""
    return " ".join((name if name.isascii() else narrow(unicodedata.normalize("NFC", name))).casefold().split())


def label_key(name: str) -> str:
    """Equal for two spellings of one label: `fold`, and 1.0 is 1. A code such as 007 is not a number."""
    number = WHOLE_NUMBER.fullmatch(folded := fold(name))
    return number[1] if number else folded


def narrow(text: str) -> str:
    """With ASCII in place of the full-width forms that East Asian keyboards type."""
    return text.translate(FULL_WIDTH)


def match_labels(labels: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """The position in `known` of each label that is there, in whatever spelling.

    Labels that a data set itself tells apart by case alone, such as the letters a and A, must match exactly.
    """
    exact = {name: position for position, name in reversed(list(enumerate(known)))}
    folded = {label_key(name): position for name, position in exact.items()}
    spellings = Counter(map(label_key, labels))
    matches = {}
    for label in labels:
        if label in exact:
            matches[label] = exact[label]
        elif spellings[label_key(label)] == 1 and label_key(label) in folded:
            matches[label] = folded[label_key(label)]
    return matches


def number_of(label: str) -> int | None:
    """3 for `3`, and for `LABEL_3`, as transformers calls an output that was given no name."""
    found = re.fullmatch(r"(?:label_)?(0|[1-9][0-9]{0,8})", label_key(label))
    return int(found[1]) if found else None


def match_outputs(labels: Sequence[str], outputs: Sequence[str], came_with: int | None = None) -> dict[str, int]:
    """A head's output for each label that it has: by name, or else a number by its position.

    Only the first `came_with` outputs have positions that data can refer to; by default, all do.
    `check_matches` says whether the matches can be trusted.
    """
    matches = match_labels(labels, outputs)
    numbers = [number_of(output) for output in outputs[:came_with]]
    in_place = all(number in (None, position) for position, number in enumerate(numbers))
    places: dict[int | None, int] = {p if in_place else n: p for p, n in enumerate(numbers)}
    for label in labels:
        number = number_of(label)
        if label not in matches and number is not None and number in places and places[number] not in matches.values():
            matches[label] = places[number]
    return {label: matches[label] for label in labels if label in matches}


def check_matches(label_sets: Iterable[Sequence[str]], outputs: Sequence[str], remedy: str = "") -> None:
    """Refuse to guess how the labels of some data sets belong to the outputs of a model's trained head."""
    sets = [(labels, match_outputs(labels, outputs)) for labels in label_sets]
    matched = {label: output for _, matches in sets for label, output in matches.items()}
    # Those of the sets that meet the head. Any other set brings new labels alone.
    meeting = {label for labels, matches in sets if matches for label in labels}
    numbers = {number_of(label) for label in meeting} - {None}
    unnamed = [n for n, output in enumerate(outputs) if output.startswith("LABEL_") and number_of(output) is not None]
    unmatched = [label for labels, matches in sets for label in labels if label not in matches]
    words = [label for label in unmatched if number_of(label) is None]
    guessed = [label for label, n in matched.items() if number_of(label) not in (None, number_of(outputs[n]))]
    if words and unnamed and (not matched or (words[0] in meeting and set(unnamed) - set(matched.values()))):
        label, warning = words[0], "the head does not say what its outputs mean"
    elif unnamed and numbers == set(range(1, len(outputs) + 1)) and unmatched:
        label, warning = "1", "the data may count from 1, where the head counts from 0"
    elif guessed and numbers != set(range(len(outputs))):
        label, warning = guessed[0], f"the data's numbers are not those from 0 to {len(outputs) - 1}"
    else:
        return
    theirs = dict.fromkeys(label for labels, _ in sets for label in labels)
    raise UserError(
        f"the model's head has the labels {some(outputs)}, and the data has {some(theirs)}. They cannot be matched: "
        f"{warning}. Say which is which with the task's key labels: {{{label}: {outputs[0]}, …}}{remedy}."
    )


def some(labels: Iterable[str]) -> str:
    """The first few, for a message."""
    names = [*labels]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def spelt_as_in(known: Iterable[str], name: Any) -> str:
    """The name in `known` that differs from `name` at most in case and separators, or else `name`."""

    def letters(name: Any) -> str:
        return re.sub(r"[-_ ]", "", str(name).lower())

    return min((own for own in known if letters(own) == letters(name)), key=lambda own: own != name, default=str(name))
