"""A trigram model of a task's prompts, from which `rehearse` draws new ones when the task's rows are gone.

It keeps only what several different prompts have in common, so a name or a number from a single row is left out.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from random import Random
from typing import Any

import torch

#: The different prompts in which a run of tokens must occur to be kept.
FEWEST_PROMPTS = 3
EDGE = -1


def fit(prompts: Sequence[Sequence[int]]) -> dict[str, Any]:
    distinct: list[Any] = sorted(set(map(tuple, prompts)))
    if len(distinct) < FEWEST_PROMPTS:  # as in running text, where a prompt is the token that begins a document
        distinct = [distinct[0][:1]]
    # The template is set apart, since its tokens recur and would lead the trigrams astray.
    start = shared_start(distinct)
    end = shared_start([prompt[len(start) :][::-1] for prompt in distinct])[::-1]
    middles = [(EDGE, EDGE, *prompt[len(start) : len(prompt) - len(end)], EDGE) for prompt in distinct]
    counts = Counter(run for own in middles for run in sorted(set(zip(own, own[1:], own[2:], strict=False))))
    trigrams = [[*run, count] for run, count in counts.items() if count >= FEWEST_PROMPTS]
    return {
        "start": torch.tensor(start, dtype=torch.long),
        "end": torch.tensor(end, dtype=torch.long),
        "trigrams": torch.tensor(trigrams, dtype=torch.long),
        "longest": max(map(len, middles)) - 3,
    }


def shared_start(prompts: Sequence[Sequence[int]]) -> list[int]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
    return [column[0] for column in columns]


def sample(model: dict[str, Any], count: int) -> list[list[int]]:
    """Where no trigram goes on from the last two tokens, it goes by the last one, or else by none."""
    following: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for first, second, third, weight in model["trigrams"].tolist():
        for context in ((first, second), (second,), ()):
            following[context][third] += weight
    random, prompts = Random(int(torch.randint(2**31, ()))), []
    for _ in range(count):
        tokens = [EDGE, EDGE]
        while following and len(tokens) < 2 + model["longest"]:
            options = next(following[own] for own in (tuple(tokens[-2:]), (tokens[-1],), ()) if own in following)
            (token,) = random.choices(list(options), list(options.values()))
            if token == EDGE:
                break
            tokens.append(token)
        prompts.append([*model["start"].tolist(), *tokens[2:], *model["end"].tolist()])
    return prompts
