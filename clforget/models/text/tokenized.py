"""A text example after tokenising, in memory and in a checkpoint."""

from typing import Any, NamedTuple

import numpy as np
import torch

from clforget.tasks.prompt import Prompt, Turn


def tokens(values: Any = ()) -> np.ndarray:
    return np.asarray(values, dtype=np.int32)


class TokenSequence(NamedTuple):
    """One sequence for the model, and the tokens that it is to predict."""

    ids: np.ndarray
    #: The positions that predict a token, and those tokens.
    reads: np.ndarray = tokens()
    targets: np.ndarray = tokens()
    #: In multiple choice, the choice that each target belongs to. For an embedding, which of the example's texts it is.
    choices: np.ndarray | int = 0
    types: np.ndarray | int = 0
    #: What the encoder of an encoder-decoder reads.
    source: np.ndarray = tokens()
    #: Whether its prompt or its answer was too long.
    cut: bool = False


class Teacher(NamedTuple):
    """What the model that wrote an answer predicted at each of its tokens."""

    #: Its likeliest tokens, [targets, k].
    tokens: np.ndarray
    #: Their logits, and last one for all other tokens together, [targets, k + 1].
    logits: np.ndarray


class Encoded(NamedTuple):
    """An example's input. Only multiple choice and embeddings have several sequences."""

    sequences: tuple[TokenSequence, ...]
    #: The tokens from which an answer is generated.
    prompt: np.ndarray = tokens()
    #: The input as it was before it was encoded.
    original: Any = None
    #: In generation, the texts that an output is scored against, as this model would write them.
    references: tuple[str, ...] = ()
    #: Whether its text was too long. Unlike a sequence's, this is no part of a checkpoint's key.
    cut: bool = False
    teacher: Teacher | None = None
    #: Where tokens are labelled: for each word, which of the `reads` is its first token, or -1 if it has none.
    word_starts: np.ndarray = tokens()
    #: What a query is to search.
    corpus: "Corpus | None" = None

    @property
    def lost_tokens(self) -> bool:
        return self.cut or any(sequence.cut for sequence in self.sequences)


class Corpus(NamedTuple):
    #: By its text, each document's position in `documents`.
    positions: dict[str, int]
    documents: list[Encoded]
    fingerprint: str


#: From a key in a checkpoint to the field that it holds. In this order, they are also hashed into checkpoints' keys.
STORED_FIELDS = {name: name for name in ("ids", "reads", "targets", "choices", "types", "source", "cut")}


def stored_parts(sequence: TokenSequence) -> dict[str, Any]:
    return {key: getattr(sequence, field) for key, field in STORED_FIELDS.items()}


def stored(encoded: Encoded) -> dict[str, Any]:
    """What training reads of it, as tensors, numbers and text."""
    sequences = [
        {name: torch.tensor(part) if np.ndim(part) else int(part) for name, part in parts.items() if np.size(part)}
        for parts in map(stored_parts, encoded.sequences)
    ]
    asked = encoded.original
    prompt = asked and {"turns": [[turn.role, turn.text] for turn in asked.turns], "choices": list(asked.choices)}
    return {"passages": sequences, "prompt": prompt}


def restored(content: dict[str, Any]) -> Encoded:
    def array(part: Any) -> Any:
        return part if isinstance(part, int) else part.numpy()

    sequences = tuple(
        TokenSequence(**{STORED_FIELDS[name]: array(part) for name, part in parts.items()})
        for parts in content["passages"]
    )
    asked = content["prompt"]
    prompt = asked and Prompt(tuple(Turn(*turn) for turn in asked["turns"]), tuple(asked["choices"]))
    return Encoded(sequences, original=prompt)
