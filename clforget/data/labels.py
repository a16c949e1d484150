"""What the labels in some rows are, how they are spelt, and those with which no score would be right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from clforget.data.cells import commonest_spellings, natural_order
from clforget.errors import UserError
from clforget.tasks.labels import label_key

if TYPE_CHECKING:
    from clforget.data.rows import Rows, Splits

#: What data sets write in place of a label that they withhold.
WITHHELD = ("-1", "?")
BETWEEN_TAGS = re.compile("[|;,]")


def all_labels(splits: Splits) -> list[str]:
    return _ordered((label for rows in splits.values() for label in rows.labels), splits)


def distinct_targets(splits: Splits) -> list[str]:
    return _ordered((target for rows in splits.values() for target in rows.targets), splits)


def declared(rows: Rows, column: str) -> Sequence[str]:
    """The names that the data set itself gives to a column's classes."""
    column = rows.table.find(column)
    return rows.table.class_names.get(column) or rows.table.item_names.get(column, ())


def one_spelling(splits: Splits) -> dict[str, Rows]:
    """Labels take their commonest spelling in the training rows. Names that a data set declares stay."""
    spellings: dict[str, str] = {}
    for split in sorted(splits, key=lambda split: split == "train"):
        spellings |= commonest_spellings(splits[split].targets)
    return {
        split: rows
        if _is_declared(rows)
        else replace(rows, rows=[row._replace(target=spellings[label_key(row.target)]) for row in rows.rows])
        for split, rows in splits.items()
    }


def check_not_withheld(splits: Splits, *, free_text: bool = False) -> None:
    """Refuse a split to be scored whose every target is a stand-in, in a task of any kind."""
    trained = _distinct(splits["train"]) if "train" in splits else set()
    for split, rows in splits.items():
        targets = _distinct(rows)
        if split == "train" or len(rows) < 2 or len(targets) > 1 or targets == trained or min(targets) not in WITHHELD:
            continue
        if free_text and (not trained or targets <= trained):  # -1 can be the answer to a sum
            continue
        raise UserError(
            f"{rows.table.origin}: the {rows.config.target} of every row is {min(targets)}, so the real ones are "
            f"withheld. Give rows that have them in data.{split}, or remove it to hold some training rows out."
        )


def check_labels(splits: Splits) -> None:
    """Refuse labels that would be taken for more classes than there are."""
    labels = {label for rows in splits.values() if not _is_declared(rows) for label in rows.targets}
    stopped = {label for label in labels if label.endswith(".")}
    check_spelt_alike(stopped, labels - stopped)
    config = next(iter(splits.values())).config
    several = _with_several_tags(labels)
    if several and not any(map(BETWEEN_TAGS.search, config.labels)):
        raise UserError(
            f"{config.target} holds several tags, as in {several!r}, and a classification takes one label a row. "
            "Use kind: multi-label-classification. If each combination is a class, say so by listing "
            f"one of them in labels: {{{several!r}: {several!r}}}."
        )


def _with_several_tags(labels: Iterable[str]) -> str | None:
    """A tag is a label too, or is first in one and later in another. In a path such as pc|mouse each has its place."""
    tags = {label: [tag.strip(" []'\"") for tag in BETWEEN_TAGS.split(label)] for label in sorted(labels)}
    firsts, uses = {own[0] for own in tags.values()} - {""}, Counter(tag for own in tags.values() for tag in set(own))
    for label, own in tags.items():
        is_phrase = re.search(r"\w, ", label) and min(uses[tag] for tag in own) == 1  # as in "grouse, partridge"
        extends_another = "," not in label and len(own) > 1 and own[0] in tags
        if extends_another or (firsts.intersection(own[1:]) and not is_phrase):
            return label
    return None


def check_spelt_alike(labels: Iterable[str], others: Collection[str]) -> None:
    """Refuse a label that is not among `others`, and differs from one of them in punctuation alone."""
    keys, by_letters = {label_key(other) for other in others}, {_letters(other): other for other in sorted(others)}
    for label in sorted(labels):
        if label_key(label) not in keys and (other := by_letters.get(_letters(label))):
            raise UserError(
                f"the labels {label!r} and {other!r} would be two classes. If they are one, add labels: "
                f"{{{label!r}: {other!r}}}. If they are two, give one of them another name there."
            )


def _ordered(names: Iterable[str], splits: Splits) -> list[str]:
    first, names = next(iter(splits.values())), set(names)
    return natural_order(names, declared(first, first.config.target)) if names else []


def _letters(label: str) -> str:
    """Without what only separates or quotes words. Signs, as in -1, 1.5 and C#, tell labels apart."""
    return re.sub(r"(?<=[^\W\d])[-_ ]+(?=\w)|(?<=\w)\.$|^['\"]|['\"]$", "", label_key(label))


def _distinct(rows: Rows) -> set[str]:
    return {
        label_key(str(target[0] if isinstance(target, tuple) and target else target)) for target in set(rows.targets)
    }


def _is_declared(rows: Rows) -> bool:
    return rows.table.find(rows.config.target) in rows.table.class_names
