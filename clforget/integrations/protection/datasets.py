"""A user's data set as a task, for strategies to sample, rehearse and take statistics from."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from clforget.errors import UserError
from clforget.integrations.protection.batches import Row, kind_of, read_batch
from clforget.integrations.protection.kinds import LIVE_KINDS
from clforget.models.live.base import LiveModel
from clforget.models.text.sentences import encode_sentences
from clforget.tasks.config import TrainSettings
from clforget.tasks.prompt import USER, Prompt, Turn
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.utils.hashing import digest
from clforget.utils.rng import seeded

#: The rows that are read of a data set without labels, and of a stream. Otherwise a rare class might be missed.
MOST_ROWS, MOST_STREAMED = 10_000, 2_000
ROWS_HASHED = 64
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids", "pixel_values", "label", "labels")


def default_collator(model: LiveModel) -> Callable[[list[Any]], Mapping[str, Any]]:
    """Rows are collated one at a time, so none needs padding."""
    if model.task_kind == "text-embedding":
        from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator

        return SentenceTransformerDataCollator(preprocess_fn=model.root.preprocess)
    from transformers import default_data_collator

    def collate(rows: list[Any]) -> Mapping[str, Any]:
        batch = default_data_collator([{name: own for name, own in row.items() if name in INPUTS} for row in rows])
        learns_all = model.kind == "causal" and model.pretrained_head is None and "input_ids" in batch
        return {"labels": batch["input_ids"], **batch} if learns_all else batch

    return collate


def task_from(model: LiveModel, name: str, loader: DataLoader[Any], settings: TrainSettings) -> Task:
    with seeded(0):  # a collator may draw masks, and the user's generators stay as they were
        places, rows, kind_name = _read(model, loader)
        kind, head = LIVE_KINDS[kind_name], model.pretrained_head
        task = Task(name, kind, kind.head_name(name, SHARED_HEAD), settings=settings, has_task_id=False)
        if head is not None and kind_name != "text-regression":
            present = {label for row in rows for label in kind.labels_in(row.target)}
            all_marked = kind_name == "multi-label-classification" or isinstance(loader.dataset, IterableDataset)
            task.labels = tuple(label for label in head.labels if all_marked or label in present)
        inputs = _Images(model, kind_name, loader, places) if rows[0].input is None else [row.input for row in rows]
        task.train = task.examples(inputs, [row.target for row in rows], [f"{name}:{n}" for n in range(len(rows))])
        hashed = task.train[:: -(-len(rows) // ROWS_HASHED)]
        parts = (part for example in hashed for part in (*_tensors(example.input), example.target))
        task.fingerprints["train"] = digest(len(rows), *parts)
    return task


def is_texts(data: Any) -> bool:
    return isinstance(data, Sequence) and len(data) > 0 and isinstance(data[0], str)


def reference_from(model: Any, name: str, data: Any, loader: DataLoader[Any], settings: TrainSettings) -> Task:
    """`data` has rows like those of `loader`, or plain texts: a chat model's prompts, or sentences to embed."""
    if not is_texts(data):
        own = data if isinstance(data, DataLoader) else DataLoader(data, collate_fn=loader.collate_fn)
        task = task_from(model, name, own, settings)
    elif model.task_kind in ("text-generation", "text-embedding"):
        kind = LIVE_KINDS["prompts" if model.task_kind == "text-generation" else model.task_kind]
        task = Task(name, kind, kind.head_name(name, None), settings=settings, decoding=kind.decoding)
        if model.task_kind == "text-embedding":
            inputs = encode_sentences(model, task, data, model.sentence_config.prompt_for("any"))
        else:
            inputs = model.encode_questions(task, [Prompt((Turn(USER, text),)) for text in data])
        task.train = task.examples(inputs, [None] * len(data), [f"{name}:{n}" for n in range(len(data))])
    else:
        raise UserError("it has plain texts. Give tokenised rows with labels, like those that the model trains on.")
    task.is_reference = True
    return task


def _read(model: LiveModel, loader: DataLoader[Any]) -> tuple[list[int], list[Row], str]:
    """Each row's place in the data set, the rows, and their kind. An image is kept only if it is streamed."""
    dataset: Any = loader.dataset
    streamed = isinstance(dataset, IterableDataset)
    if streamed:
        items: Any = enumerate(islice(dataset, MOST_STREAMED))
    else:
        chosen = torch.randperm(len(dataset))[: None if model.pretrained_head else MOST_ROWS].sort().values
        items = ((place, dataset[place]) for place in chosen.tolist())
    places, rows, kind = [], [], ""
    for place, item in items:
        batch = loader.collate_fn([item])
        kind = kind or kind_of(model, batch)
        for row in read_batch(model, kind, batch).rows:
            places.append(place)
            rows.append(
                Row(None if model.kind == "image" and not streamed else row.input, row.target, row.positions[:0].copy())
            )
    if streamed and places and ((again := iter(dataset)) is iter(dataset) or next(again, None) is None):
        raise UserError("the stream can be read only once, and the strategy reads some of it before training.")
    if not rows:
        raise UserError("the data has no row with a label.")
    return places, rows, kind


class _Images(Sequence[Any]):
    """Each is read again when it is needed."""

    def __init__(self, model: LiveModel, kind: str, loader: DataLoader[Any], places: Sequence[int]) -> None:
        self._model, self._kind, self._loader, self._places = model, kind, loader, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        batch = self._loader.collate_fn([self._loader.dataset[self._places[index]]])
        return read_batch(self._model, self._kind, batch).rows[0].input


def _tensors(encoded: Any) -> list[Any]:
    if isinstance(encoded, torch.Tensor):
        return [encoded]
    return [part.tobytes() for own in encoded.sequences for part in (own.ids, own.targets, own.source)]
