"""What a task's labels are called, and the labels with which no score would be right."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache

from clforget.data.cells import commonest_spellings, names_in, natural_order
from clforget.data.rows import Rows
from clforget.data.table import Table
from clforget.data.task_schema import TaskConfig
from clforget.errors import UserError, unknown, within
from clforget.scenario.schema import Scenario
from clforget.scenario.shared_head import base_labels
from clforget.scenario.task_splits import Splits, labels_of
from clforget.tasks.labels import label_key, match_labels

#: What data sets write in place of a label that they withhold.
WITHHELD = ("-1", "?")
#: A label is rare if it has at most this many of a split's rows, or this share of them.
RARE_ROWS, RARE_SHARE = 2, 0.01
BETWEEN_TAGS = re.compile("[|;,]")

Entry = tuple[TaskConfig, Splits]


def renamed(tables: Mapping[str, Table], config: TaskConfig) -> dict[str, Table]:
    """With the new names that the task's key `labels` gives."""
    if not config.labels:
        return dict(tables)
    unused, present, result = set(config.labels), set(), {}
    for split, table in tables.items():
        with within(table.origin):
            column = table.find(config.target)
            declared = table.class_names.get(column)
            names = declared or names_in(table, column)
        distinct = list(dict.fromkeys(filter(None, names)))
        present.update(distinct)
        if declared:  # declared names are exact: two of them may differ in case alone
            keys = {distinct[position]: key for key, position in match_labels(list(config.labels), distinct).items()}
        else:
            by_spelling = {label_key(key): key for key in config.labels}
            keys = {name: name if name in config.labels else by_spelling.get(label_key(name), "") for name in distinct}
        unused -= set(keys.values())
        new = [config.labels.get(keys.get(name or "", ""), name or "") for name in names]
        if declared:
            result[split] = replace(table, class_names={**table.class_names, column: new})
        else:
            result[split] = replace(table, columns={**table.columns, column: new})
    if unused and not config.lost_training_rows:
        raise UserError(f"labels: {unknown('label', min(unused), natural_order(present))}")
    return result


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


def check_not_withheld(splits: Splits) -> None:
    """Refuse a split to be scored whose every target is a stand-in, in a task of any kind."""
    trained = _distinct(splits["train"]) if "train" in splits else set()
    for split, rows in splits.items():
        targets = _distinct(rows)
        if split == "train" or len(rows) < 2 or len(targets) > 1 or targets == trained or min(targets) not in WITHHELD:
            continue
        if rows.config.task_kind.per_token and (not trained or targets <= trained):  # -1 can be the answer to a sum
            continue
        raise UserError(
            f"{rows.table.origin}: the {rows.config.target} of every row is {min(targets)}, so the real ones are "
            f"withheld. Give rows that have them in data.{split}, or remove it to hold some training rows out."
        )


def check_labels(splits: Splits) -> None:
    """Refuse labels that would be taken for more classes than there are."""
    labels = {label for rows in splits.values() if not _is_declared(rows) for label in rows.targets}
    stopped = {label for label in labels if label.endswith(".")}
    _check_spelt_alike(stopped, labels - stopped)
    config = next(iter(splits.values())).config
    several = _with_several_tags(labels)
    if several and not any(map(BETWEEN_TAGS.search, config.labels)):
        raise UserError(
            f"{config.target} holds several tags, as in {several!r}, and a classification takes one label a row. "
            "Use kind: text-generation, or a task for each tag. If each combination is a class, say so by listing "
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


def _check_spelt_alike(labels: Iterable[str], others: Collection[str]) -> None:
    """Refuse a label that is not among `others`, and differs from one of them in punctuation alone."""
    keys, by_letters = {label_key(other) for other in others}, {_letters(other): other for other in sorted(others)}
    for label in sorted(labels):
        if label_key(label) not in keys and (other := by_letters.get(_letters(label))):
            raise UserError(
                f"the labels {label!r} and {other!r} would be two classes. If they are one, add labels: "
                f"{{{label!r}: {other!r}}}. If they are two, give one of them another name there."
            )


def check_scored_labels(scenario: Scenario, trained: list[Entry], probes: list[Entry], *, inherits_head: bool) -> None:
    """Refuse labels that are scored and never trained. The entries are not yet cut or limited.

    If the shared head is a checkpoint's, it may know any label.
    """
    shared = scenario.heads == "shared"
    trained, probes = (
        [(config, splits) for config, splits in entries if config.task_kind.has_labels and not config.uses_own_head]
        for entries in (trained, probes)
    )
    if shared and not scenario.independent:
        earlier: set[str] = set()
        for config, splits in [*trained, *(probe for probe in probes if "train" not in probe[1])]:
            labels = set((splits.get("train") or splits["test"]).targets)
            with within(config.name):
                _check_spelt_alike(labels, earlier)
            earlier |= labels

    @cache
    def of_head() -> list[str]:
        learnt = [splits["train"] for _, splits in trained if "train" in splits]
        return [*{label for rows in learnt for label in rows.targets}, *base_labels(scenario)]

    def head_knows(label: str) -> bool:
        return shared and (inherits_head or bool(match_labels([label], of_head())))

    for entries, is_known in ((trained, head_knows), (probes, lambda label: False)):
        for config, splits in entries:
            for rows in splits.values():
                if config.needs_training_rows and rows.source != "train":
                    with within(config.name):
                        _check_trained(rows, labels_of(splits["train"]), is_known)


def _check_trained(rows: Rows, trained: list[str], is_known: Callable[[str], bool]) -> None:
    """A long tail of classes always leaves a few with test rows alone. The model will get those wrong in use too, so
    they count. A common label that no training row has is a mistake in the data, and a cut by classes would lose any.
    """
    counts, classes = Counter(rows.targets), rows.config.cut and rows.config.cut.classes
    listed = [label for group in classes for label in group] if isinstance(classes, list) else None
    _check_spelt_alike(counts, trained)
    matched = match_labels(list(counts), trained)
    untrained = [label for label, _ in counts.most_common() if label not in matched]
    most = sum(counts[label] for label in untrained) > len(rows) / 2
    for label in untrained:
        if listed and not match_labels([label], listed):
            continue
        rare = counts[label] <= max(RARE_ROWS, RARE_SHARE * len(rows)) and not most
        if classes or label_key(label) in WITHHELD or not (rare or is_known(label)):
            raise UserError(
                f"{rows.table.origin}: {counts[label]} of {len(rows)} rows have a label that no training row has: "
                f"{unknown('label', label, trained)} Rename it with labels: {{{label!r}: NAME}}, or list the labels "
                f"to keep in where: {{{rows.config.target}: […]}}."
            )


def _letters(label: str) -> str:
    """Without what only separates or quotes words. Signs, as in -1, 1.5 and C#, tell labels apart."""
    return re.sub(r"(?<=[^\W\d])[-_ ]+(?=\w)|(?<=\w)\.$|^['\"]|['\"]$", "", label_key(label))


def _distinct(rows: Rows) -> set[str]:
    return {label_key(str(target[0] if isinstance(target, tuple) else target)) for target in set(rows.targets)}


def _is_declared(rows: Rows) -> bool:
    return rows.table.find(rows.config.target) in rows.table.class_names
