"""Entities in a text, as a tag for each word: B-PER begins a person, I-PER goes on with one, and O is no entity.

A word's first token answers for it. Its further tokens learn I-PER too, so that a pipeline can be given raw text.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from clforget.data.cells import lists_in
from clforget.data.entity_tags import OUTSIDE, as_iob2, check_tags, inside, parts_of
from clforget.data.table import Row, Table
from clforget.errors import UserError
from clforget.kinds.language_modeling import relative_length
from clforget.kinds.several_labels import SeveralLabels
from clforget.kinds.softmax import SoftmaxKind
from clforget.tasks import linear_probe
from clforget.tasks.labels import label_key
from clforget.tasks.task import ABSENT, Batch, Example, Task
from clforget.utils.extras import require

if TYPE_CHECKING:
    from clforget.evaluation.predictor import Predictor
    from clforget.scenario.task_schema import TaskConfig

#: A probe's fresh head is fitted to no more words than this.
MOST_PROBED_WORDS = 8000


@lru_cache(maxsize=64)
def _unmarked(own: tuple[str, ...], outputs: tuple[str, ...]) -> list[int]:
    types = {label_key(parts_of(label)[1] or OUTSIDE) for label in own}
    return [label_key(parts_of(label)[1] or OUTSIDE) not in types for label in outputs]


class TokenClassification(SeveralLabels, SoftmaxKind):
    default_metric = "entity_f1"
    forms = ("entities",)
    card = "tokens"
    labels_tokens = True

    def input_columns(self, config: TaskConfig) -> list[str]:
        return config.input or ["tokens"]

    def check(self, config: TaskConfig) -> None:
        super().check(config)
        require("entities")
        if len(self.input_columns(config)) > 1:
            raise UserError("input takes one column, which has each row's words.")

    def lists(self, table: Table, column: str) -> list[list[str]]:
        return lists_in(table, column, r"\s+")

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        rows, sentences, tagged = (
            [],
            *(self.lists(table, name) for name in (*self.input_columns(config), config.target)),
        )
        check_tags(table, sentences, tagged)
        for index, (words, tags) in enumerate(zip(sentences, tagged, strict=True)):
            # A word with spaces in it becomes several.
            pairs = zip(words, as_iob2(tags), strict=True)
            parts = [(part, inside(tag) if n else tag) for word, tag in pairs for n, part in enumerate(word.split())]
            if parts:
                target = tuple(as_iob2([tag for _, tag in parts]))
                rows.append(Row(index, target, text=" ".join(part for part, _ in parts)))
        return rows

    def class_name(self, label: str) -> str | None:
        return parts_of(label)[1]

    def renamed_label(self, label: str, names: Mapping[str, str]) -> str:
        """By the whole tag, or by its type. A type that is renamed to O is no longer marked."""
        prefix, name = parts_of(label)
        if label_key(label) in names or name is None or label_key(name) not in names:
            return super().renamed_label(label, names)
        return OUTSIDE if (new := names[label_key(name)]) == OUTSIDE else f"{prefix}-{new}" if prefix else new

    def labels_in(self, target: Sequence[str]) -> Sequence[str]:
        return [OUTSIDE, *(f"{prefix}-{name}" for name in self.classes_among(sorted(set(target))) for prefix in "BI")]

    def keep_classes(self, target: Sequence[str], classes: Collection[str]) -> tuple[str, ...]:
        return tuple(tag if self.class_name(tag) in classes else OUTSIDE for tag in target)

    def encode(self, model: Any, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        """A token's target is the position of its tag in `labels_in` of its example, since the head may yet grow."""
        from clforget.models.text.words import encode_words  # slow to import

        encoded = []
        for own, tags in zip(encode_words(model, task, list(inputs)), targets, strict=True):
            (sequence,), labels = own.sequences, list(self.labels_in(tags))
            ids = np.array([labels.index(inside(tags[word])) for word in sequence.targets], dtype=np.int32)
            for tag, start in zip(tags, own.word_starts, strict=True):
                if start >= 0:
                    ids[start] = labels.index(tag)
            encoded.append(own._replace(sequences=(sequence._replace(targets=ids),)))
        return encoded

    def encode_target(self, example: Example, labels: Sequence[str]) -> list[list[int]]:
        """The output of each of `labels_in`, and for each output whether the task leaves its entities as O."""
        outputs = [labels.index(label) for label in self.labels_in(example.target)]
        return [outputs + [0] * (len(labels) - len(outputs)), _unmarked(example.task.labels, tuple(labels))]

    def example_weight(self, model: Any, example: Example) -> float:
        return relative_length(model, example)

    def logit_examples(self, batch: Batch) -> Tensor:
        return batch.inputs["owners"]

    def logit_targets(self, batch: Batch, targets: Tensor) -> Tensor:
        """[tokens, outputs]: which answers are right. For an O, those are also the types that its task lacks."""
        outputs, unmarked = targets[batch.positions_of(batch.inputs["owners"])].unbind(1)
        ids = batch.inputs["target_ids"].clamp_max(outputs.shape[1] - 1)[:, None]
        return (unmarked * (ids == 0)).scatter(1, outputs.gather(1, ids).long(), 1.0)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.logsumexp(-1) - logits.masked_fill(targets == 0, ABSENT).logsumexp(-1)

    def sample(self, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter(1, super().sample(logits)[:, None], 1.0)

    def predict_split(self, predictor: Predictor, form: str) -> list[Any] | None:
        if (labels := predictor.labels()) is None:
            return None
        tags = _by_word(predictor, [self.predict(logits, labels) for logits in predictor.token_outputs()])
        # A head that came with the model may have another scheme.
        is_iob = all(label == OUTSIDE or label[:2] in ("B-", "I-") for label in labels)
        return self.of_own_classes(predictor, tags if is_iob else list(map(as_iob2, tags)))

    def predict_with_fresh_head(self, predictor: Predictor) -> list[Any]:
        rows, states, tags = predictor.task.train, [], []
        for row, own in zip(rows, predictor.on(rows).token_outputs(), strict=True):
            states.append(own[(starts := row.input.word_starts)[starts >= 0].tolist()])
            tags += [tag for tag, start in zip(row.target, starts, strict=True) if start >= 0]
        asked, stride = predictor.token_outputs(), -(-len(tags) // MOST_PROBED_WORDS)
        features, queries = (torch.cat(parts).double().numpy() for parts in (states, asked))
        answers = iter(linear_probe.predict_labels(features[::stride], tags[::stride], queries))
        return self.of_own_classes(predictor, _by_word(predictor, [[next(answers) for _ in own] for own in asked]))


def _by_word(predictor: Predictor, by_token: Sequence[Sequence[str]]) -> list[list[str]]:
    """A word that the length limit cut off is answered with O."""
    pairs = zip(predictor.examples, by_token, strict=True)
    return [[own[start] if start >= 0 else OUTSIDE for start in row.input.word_starts] for row, own in pairs]
