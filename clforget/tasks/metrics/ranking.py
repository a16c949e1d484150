"""Retrieval. A query's prediction is the rank of each of its relevant documents in the corpus, counted from 1."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

SIMILARITIES_AT_ONCE = 2**24


def ranks_of(queries: Tensor, documents: Tensor, relevant: Sequence[Sequence[int]]) -> list[list[int]]:
    """In a tie the relevant document comes last, so a model that has collapsed does not look perfect."""
    chunks = queries.split(max(1, SIMILARITIES_AT_ONCE // len(documents)))
    ranks = []
    for similarities, own in zip((row for chunk in chunks for row in chunk @ documents.T), relevant, strict=True):
        found = similarities[list(own)]
        others = (similarities >= found[:, None]).sum(1) - (found >= found[:, None]).sum(1)
        ranks.append((others + found.argsort(descending=True, stable=True).argsort() + 1).tolist())
    return ranks


def mean_score(name: str, depth: int, targets: Sequence[Any], predictions: Sequence[Sequence[int]]) -> float:
    """`name` is that of one of torchmetrics' functions for retrieval."""
    return fmean(_score(name, depth, frozenset(r for r in ranks if r <= depth), len(ranks)) for ranks in predictions)


@lru_cache(maxsize=2**16)  # intervals score each query many times
def _score(name: str, depth: int, hits: frozenset[int], relevant: int) -> float:
    from torchmetrics.functional import retrieval  # slow to import

    is_relevant = torch.tensor([rank in hits for rank in range(1, depth + 1)] + [True] * (relevant - len(hits)))
    return float(getattr(retrieval, name)(torch.arange(len(is_relevant), 0, -1.0), is_relevant, top_k=depth))
