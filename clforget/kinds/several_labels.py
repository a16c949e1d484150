"""What the kinds share whose target is a tuple of labels.

A task's rows say nothing about the labels that it does not have. On a shared head, its loss leaves those free, and
they count neither for nor against its score.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from clforget.data.cells import commonest_spellings, natural_order
from clforget.data.table import Table
from clforget.errors import UserError, unknown, within
from clforget.kinds.base import TaskKind
from clforget.tasks.labels import label_key

if TYPE_CHECKING:
    from clforget.data.rows import Splits
    from clforget.evaluation.predictor import Predictor
    from clforget.scenario.task_schema import TaskConfig


class SeveralLabels(TaskKind):
    @abstractmethod
    def lists(self, table: Table, column: str) -> list[list[str]]:
        """The labels that each cell of the target column holds."""

    @abstractmethod
    def keep_classes(self, target: Sequence[str], classes: Collection[str]) -> tuple[str, ...]:
        """A target or a prediction, as if there were no other classes."""

    def class_name(self, label: str) -> str | None:
        """The class that a label stands for, by which it is renamed and a data set is cut."""
        return label

    def renamed_label(self, label: str, names: Mapping[str, str]) -> str:
        """`names` has the new ones by the `label_key` of the old."""
        return names.get(label_key(label), label)

    def classes_among(self, labels: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self.class_name, labels))))

    def check(self, config: TaskConfig) -> None:
        self._check_inputs(config)
        if config.limit.shots:
            raise UserError(f"a row of {self.name} has several classes, so it has no shots. Use limit.train.")

    def renamed(self, tables: Mapping[str, Table], config: TaskConfig) -> dict[str, Table]:
        """With the new names that the task's key `labels` gives."""
        names, present, result = {label_key(old): new for old, new in config.labels.items()}, set[str](), {}
        for split, table in tables.items():
            with within(table.origin):
                column, cells = table.find(config.target), self.lists(table, config.target)
            present.update(label for cell in cells for label in cell)
            new = [[self.renamed_label(label, names) for label in cell] for cell in cells]
            item_names = {name: own for name, own in table.item_names.items() if name != column}
            result[split] = replace(table, columns={**table.columns, column: new}, item_names=item_names)
        keys = set(map(label_key, [*present, *self.classes_among(list(present))]))
        if (unused := [old for old in config.labels if label_key(old) not in keys]) and not config.lost_training_rows:
            raise UserError(f"labels: {unknown('label', unused[0], natural_order(present))}")
        return result

    def after_reading(self, splits: Splits, config: TaskConfig) -> Splits:
        """Labels take their commonest spelling in the training rows."""
        spellings: dict[str, str] = {}
        for split in sorted(splits, key=lambda split: split == "train"):
            if not self.classes_among(labels := splits[split].labels):
                raise UserError(f"{splits[split].table.origin}: no row has a label in {config.target}.")
            spellings |= commonest_spellings(labels)

        def respelt(target: Sequence[str]) -> Any:
            return self.keep_classes([spellings[label_key(label)] for label in target], classes)

        classes = set(self.classes_among(list(spellings.values())))
        return {
            split: replace(rows, rows=[row._replace(target=respelt(row.target)) for row in rows.rows])
            for split, rows in splits.items()
        }

    def of_own_classes(self, predictor: Predictor, predictions: Sequence[Sequence[str]]) -> list[Any]:
        """Without the classes of other tasks, which this one's rows do not mark."""
        scored = {label for example in predictor.examples for label in example.target}
        classes = set(self.classes_among([*predictor.task.labels, *scored]))
        return [list(self.keep_classes(prediction, classes)) for prediction in predictions]
