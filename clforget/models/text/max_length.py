"""How many tokens a model can read, and what is cut to fit. This takes its configuration and tokenizer, no weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from clforget.models.hf.family import family_of

UNLIMITED = 2**20
TEXTS_AT_ONCE = 4096
POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def positions(config: Any) -> int:
    """The longest sequence that the architecture allows."""
    text = config.get_text_config()
    stated = (getattr(text, key, None) for key in POSITION_KEYS)
    most = next((number for number in stated if number and number > 0), UNLIMITED)
    return most - ((config.pad_token_id or 0) + 1 if family_of(config.model_type).positions_follow_padding else 0)


def limit_for(max_length: int | None, most: int, tokenizer: Any) -> int:
    """Where the architecture sets no limit, as T5's does not, the tokenizer may state the model's."""
    if most - 2 <= getattr(tokenizer, "model_max_length", most) < most:  # positions may count on from the padding's id
        most = int(tokenizer.model_max_length)
    return min(max_length or (most if most < UNLIMITED else int(tokenizer.model_max_length)), most)


def tokenized(tokenizer: Any, texts: Sequence[Any], limit: int, **options: Any) -> Iterator[dict[str, Any]]:
    """The tokenizer's row for each text or pair, and under `cut` whether it lost tokens."""
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        chunk = [texts[index] for index in range(start, min(start + TEXTS_AT_ONCE, len(texts)))]
        rows = tokenizer(chunk, truncation=True, max_length=limit, **options)
        full = [index for index, ids in enumerate(rows["input_ids"]) if len(ids) == limit]
        cut = set()
        if full:
            longer = tokenizer([chunk[index] for index in full], truncation=True, max_length=limit + 1, **options)
            cut = {index for index, ids in zip(full, longer["input_ids"], strict=True) if len(ids) > limit}
        for index, row in enumerate(zip(*rows.values(), strict=True)):
            yield dict(zip(rows, row, strict=True), cut=index in cut)


def kept_of_prompt(length: int, limit: int) -> np.ndarray:
    """The positions that stay. A long prompt loses its middle: its end holds the question, or the cue to answer."""
    tail = limit // 4
    return np.arange(length) if length <= limit else np.r_[: limit - tail, length - tail : length]


def shares_of(most: int, prompt: int, answer: int) -> tuple[int, int]:
    """The limits of a prompt and an answer that share `most` tokens. Each can have half, and what the other leaves."""
    for_answer = min(answer, max(most // 2, most - prompt))
    return most - for_answer, for_answer
