"""Inputs that were meant for a classifier, as questions to the model's own head."""

import math
from collections.abc import Sequence

import numpy as np

from clforget.models.base import Pretrained
from clforget.models.hf.encoder import MASKED_SHARE, TextModel
from clforget.models.text.tokenized import Encoded, TokenSequence
from clforget.tasks import KINDS
from clforget.tasks.kinds.generation import TOKEN_HEAD
from clforget.tasks.task import Example, Task

#: Each token that is asked about has a logit for the whole vocabulary.
MOST_TOKENS = 32


def for_own_head(model: Pretrained, examples: Sequence[Example], like: Task) -> list[Example]:
    """Images are compared with the prompts of `like`, and texts are modelled. The targets mean nothing."""
    if not examples:
        return []
    ids = [example.id for example in examples]
    if like.class_prompts:
        labels = [like.labels[0]] * len(examples)
        return like.examples(model.encode(like, [example.input.pixels for example in examples], labels), labels, ids)
    task = Task(like.name, KINDS["language-modeling"], TOKEN_HEAD, settings=like.settings, mean_target_tokens=1.0)
    mask = model.tokenizer.mask_token_id if isinstance(model, TextModel) else None
    inputs = [Encoded((_asked(example.input.sequences[0], mask),)) for example in examples]
    return task.examples(inputs, [None] * len(examples), ids)


def _asked(sequence: TokenSequence, mask: int | None) -> TokenSequence:
    ids, stride = sequence.ids.copy(), math.ceil(len(sequence.ids) / MOST_TOKENS)
    if mask is None:
        reads = np.arange(0, len(ids), stride)
    else:  # from the first word on, which follows a special token
        reads = np.arange(min(1, len(ids) - 1), len(ids), max(stride, round(1 / MASKED_SHARE)))
        ids[reads] = mask
    return sequence._replace(ids=ids, reads=reads, targets=sequence.ids[reads])
