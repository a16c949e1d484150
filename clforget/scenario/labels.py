"""Renaming a task's labels, and refusing those that a scenario scores and never trains."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from clforget.data.cells import names_in, natural_order
from clforget.data.labels import WITHHELD, all_labels, check_spelt_alike
from clforget.data.rows import Rows, Splits
from clforget.data.table import Table
from clforget.errors import UserError, unknown, within
from clforget.kinds.several_labels import SeveralLabels
from clforget.scenario.schema import Scenario
from clforget.scenario.shared_head import base_labels
from clforget.scenario.task_schema import TaskConfig
from clforget.tasks.labels import label_key, match_labels

#: A label is rare if it has at most this many of a split's rows, or this share of them.
RARE_ROWS, RARE_SHARE = 2, 0.01

Entry = tuple[TaskConfig, Splits]


def renamed(tables: Mapping[str, Table], config: TaskConfig) -> dict[str, Table]:
    """With the new names that the task's key `labels` gives."""
    if not config.labels:
        return dict(tables)
    if isinstance(config.task_kind, SeveralLabels):
        return config.task_kind.renamed(tables, config)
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


def check_scored_labels(scenario: Scenario, trained: list[Entry], probes: list[Entry], *, inherits_head: bool) -> None:
    """Refuse labels that are scored and never trained. The entries are not yet cut or limited.

    If the shared head is a checkpoint's, it may know any label.
    """
    shared = scenario.heads == "shared"
    trained, probes = (
        [(config, splits) for config, splits in entries if _has_classes(splits) and not config.uses_pretrained_head]
        for entries in (trained, probes)
    )
    if shared and not scenario.independent:
        earlier: set[str] = set()
        for config, splits in [*trained, *(probe for probe in probes if "train" not in probe[1])]:
            labels = set((splits.get("train") or splits["test"]).targets)
            with within(config.name):
                check_spelt_alike(labels, earlier)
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
                        _check_trained(rows, all_labels({"train": splits["train"]}), is_known)


def _check_trained(rows: Rows, trained: list[str], is_known: Callable[[str], bool]) -> None:
    """A long tail of classes always leaves a few with test rows alone. The model will get those wrong in use too, so
    they count. A common label that no training row has is a mistake in the data, and a cut by classes would lose any.
    """
    counts, classes = Counter(rows.targets), rows.config.cut and rows.config.cut.classes
    listed = [label for group in classes for label in group] if isinstance(classes, list) else None
    check_spelt_alike(counts, trained)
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


def _has_classes(splits: Splits) -> bool:
    return any(own is not None for rows in splits.values() for own in rows.classes)
