"""A batch that the user's collator made, as rows again: without padding, and with packed texts apart."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clforget.data.entity_tags import OUTSIDE
from clforget.errors import UserError
from clforget.models.live.base import LiveModel
from clforget.models.live.views import Unknown
from clforget.models.text.sentences import pooled
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.task import EMBEDDED_TEXTS, VALUE

#: The label of what takes no loss.
IGNORED = -100
#: Parts of the names of inputs that a text's tokens do not stand for.
OTHER_INPUTS = ("pixel_values", "input_features", "input_values", "inputs_embeds")


class Row(NamedTuple):
    input: Any
    target: Any
    #: Where its tokens are, or its image is, among the states of the user's forward pass.
    positions: np.ndarray


class Rows(NamedTuple):
    rows: list[Row]
    #: For each call of the model in the user's forward pass, the shape of its states but for their width.
    shapes: list[tuple[int, ...]]


def kind_of(model: LiveModel, batch: Mapping[str, Any]) -> str:
    """A classifier's labels decide its loss, as they do in transformers."""
    assert model.task_kind is not None
    if model.task_kind not in ("text-classification", "image-classification") or model.pretrained_head is None:
        return model.task_kind
    labels, problem = _labels(batch), model.original.config.problem_type
    if model.pretrained_head.labels == [VALUE]:
        return "text-regression"
    if problem == "multi_label_classification" or (problem is None and labels.is_floating_point()):
        return "multi-label-classification"
    if labels.is_floating_point():
        raise Unknown("its labels are several numbers a row")
    return model.task_kind


def read_batch(model: Any, kind: str, batch: Mapping[str, Any]) -> Rows:
    """A row with no label is left out."""
    if model.kind == "image":
        images, targets = batch["pixel_values"].detach().cpu(), _targets(model, kind, batch)
        rows = [Row(images[n], target, np.array(n, ndmin=1)) for n, target in enumerate(targets) if target is not None]
        return Rows(rows, [(len(images),)])
    if others := [name for name in batch if any(part in name for part in OTHER_INPUTS)]:
        raise Unknown(f"its batches have {others[0]}, and clforget reads only their tokens")
    if kind == "text-embedding":
        return _sentences(model, batch)
    if "input_ids" not in batch:
        raise UserError(f"a batch has {', '.join(batch) or 'nothing'}, and no input_ids. Tokenise the rows first.")
    if model.kind == "encoder-decoder":
        return Rows(list(_pairs(model, batch)), [tuple(_labels(batch).shape)])
    by_token = kind in ("text-generation", "language-modeling", "token-classification")
    found = _with_token_labels(model, kind, batch) if by_token else _with_one_label(model, kind, batch)
    return Rows(list(found), [tuple(batch["input_ids"].shape)])


def _with_one_label(model: Any, kind: str, batch: Mapping[str, Any]) -> Iterator[Row]:
    for (sequence, positions), target in zip(_texts(batch), _targets(model, kind, batch), strict=True):
        if target is not None:
            yield Row(Encoded((sequence,)), target, positions)


def _with_token_labels(model: Any, kind: str, batch: Mapping[str, Any]) -> Iterator[Row]:
    shifts = kind == "text-generation" and "shift_labels" not in batch
    labels = _array(batch["shift_labels"] if "shift_labels" in batch else _labels(batch)).ravel()
    for sequence, positions in _texts(batch):
        own = labels[positions][shifts:]
        if not len(reads := np.flatnonzero(own != IGNORED)):
            continue
        targets, target = own[reads], None
        if kind == "text-generation":  # no token after the last that predicts one has a part in the loss
            sequence, positions = TokenSequence(sequence.ids[: reads[-1] + 1]), positions[: reads[-1] + 1]
        if kind == "token-classification":
            names = _names(model)
            tags = [names[output] for output in targets]
            target = tuple(dict.fromkeys([OUTSIDE] * (OUTSIDE in names) + tags))
            targets = np.array([target.index(tag) for tag in tags])
        yield Row(Encoded((sequence._replace(reads=tokens(reads), targets=tokens(targets)),)), target, positions)


def _pairs(model: Any, batch: Mapping[str, Any]) -> Iterator[Row]:
    labels, given = _labels(batch), batch.get("decoder_input_ids")
    shifted = _shifted(model.original, labels) if given is None else given
    for row, ((source, _), own, ids) in enumerate(zip(_texts(batch), _array(labels), _array(shifted), strict=True)):
        if len(reads := np.flatnonzero(own != IGNORED)):
            sequence = TokenSequence(tokens(ids[: reads[-1] + 1]), tokens(reads), tokens(own[reads]), source=source.ids)
            yield Row(Encoded((sequence,)), None, row * len(own) + np.arange(reads[-1] + 1))


def _shifted(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    earlier = labels[:, :-1].masked_fill(labels[:, :-1] == IGNORED, model.config.pad_token_id)
    return torch.nn.functional.pad(earlier, (1, 0), value=model.config.decoder_start_token_id)


def _sentences(model: Any, batch: Mapping[str, Any]) -> Rows:
    """Of a row's texts, only the first three are read."""
    prefixes = [name.removesuffix("input_ids") for name in batch if name.endswith("_input_ids")]
    columns, shapes, offset = [], [], 0
    for place, prefix in enumerate(prefixes):
        features = {name.removeprefix(prefix): value for name, value in batch.items() if name.startswith(prefix)}
        prompt = 0 if model.sentence_config.pools_prompt else int(np.ravel(_array(features.get("prompt_length", 0)))[0])
        columns.append(
            [(pooled(model, text.ids, prompt)._replace(choices=place), at + offset) for text, at in _texts(features)]
        )
        shapes.append(tuple(features["input_ids"].shape))
        offset += features["input_ids"].numel()
    if not columns:
        raise Unknown("its batches have no texts")
    labels, rows = batch.get("label"), []
    scored = len(columns) == 2 and labels is not None and labels.ndim == 1 and labels.is_floating_point()
    for row, texts in enumerate(zip(*columns[:EMBEDDED_TEXTS], strict=True)):
        sequences, positions = zip(*texts, strict=True)
        target = float(batch["label"][row]) if scored else () if labels is None and len(columns) > 1 else None
        rows.append(Row(Encoded(sequences), target, np.concatenate(positions)))
    return Rows(rows, shapes)


def _texts(batch: Mapping[str, Any]) -> Iterator[tuple[TokenSequence, np.ndarray]]:
    """Each text, with the positions of its tokens in the flattened batch. A packed text begins at position 0."""
    ids, mask = _array(batch["input_ids"]), batch.get("attention_mask")
    if ids.ndim != 2 or (mask is not None and mask.ndim != 2):
        raise Unknown("its input_ids or attention_mask are not of the shape [texts, tokens]")
    types, counted = (batch.get(name) for name in ("token_type_ids", "position_ids"))
    types = None if types is None else _array(types).ravel()
    begins = np.broadcast_to(False if counted is None else _array(counted) == 0, ids.shape).ravel()
    for row, present in enumerate(np.ones_like(ids) if mask is None else _array(mask)):
        kept = row * ids.shape[1] + np.flatnonzero(present)
        for positions in np.split(kept, np.flatnonzero(begins[kept][1:]) + 1):
            own_types = 0 if types is None else tokens(types[positions])
            yield TokenSequence(tokens(ids.ravel()[positions]), types=own_types), positions


def _targets(model: Any, kind: str, batch: Mapping[str, Any]) -> list[Any]:
    labels, names = _labels(batch), _names(model)
    if kind == "text-regression":
        return labels.flatten().float().tolist()
    if kind == "multi-label-classification":
        if not ((labels == 0) | (labels == 1)).all():
            raise Unknown("its labels are probabilities, and clforget reads only 0 and 1")
        return [tuple(name for name, has in zip(names, row, strict=True) if has) for row in labels.tolist()]
    outputs = labels.flatten().tolist()
    if strange := [output for output in outputs if output != IGNORED and not 0 <= output < len(names)]:
        raise UserError(
            f"a row has the label {strange[0]}, and the model has {len(names)} outputs. Check its id2label."
        )
    return [None if output == IGNORED else names[output] for output in outputs]


def _names(model: Any) -> list[str]:
    """In the order of the user's own label ids."""
    head = model.pretrained_head
    return [label for _, label in sorted(zip(head.rows, head.labels, strict=True))]


def _labels(batch: Mapping[str, Any]) -> Tensor:
    if batch.get("labels") is None:
        raise Unknown("its batches have no labels")
    return batch["labels"]


def _array(values: Any) -> np.ndarray:
    return torch.as_tensor(values).cpu().numpy()
