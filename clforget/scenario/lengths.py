"""How many of a task's texts are longer than its `max_length`. That takes the model's tokenizer, and no weights."""

import random
from typing import Any

from clforget.errors import UserError
from clforget.scenario.prepared import Prepared, TaskData
from clforget.tasks.settings import TrainSettings

MOST_MEASURED = 5000


def cut_shares(prepared: Prepared) -> dict[str, tuple[float, int]]:
    """By name, the share that is cut and the length at which. Empty if there is no tokenizer to be had."""
    scenario = prepared.scenario
    if scenario.modality != "text":
        return {}
    from clforget.models.fetching import loading
    from clforget.models.tokens import load_tokenizer

    try:
        with loading(scenario.model_source):
            tokenizer = load_tokenizer(scenario.model_source, scenario.model.revision)
    except UserError:
        return {}
    shares = {}
    for task in prepared.entries:
        asked = TrainSettings(**{**scenario.train, **task.config.train}).max_length
        limit = min(asked or 2**20, tokenizer.model_max_length)
        shares[task.name] = _share_past(limit, task, tokenizer), limit
    return shares


def _share_past(limit: int, task: TaskData, tokenizer: Any) -> float:
    """A generated answer has as many tokens again as its prompt."""
    rows = [pair for split in task.splits.values() for pair in zip(split.texts(), split.targets, strict=True)]
    rows = random.Random(0).sample(rows, min(len(rows), MOST_MEASURED))
    kind = task.config.task_kind
    parts: list[list[Any]] = [[str(text) if kind.prompted else text for text, _ in rows]]
    if "text" in kind.forms:
        parts.append([references[0] for _, references in rows])
    lengths = [map(len, tokenizer(part, truncation=True, max_length=limit + 1)["input_ids"]) for part in parts]
    return sum(max(row) > limit for row in zip(*lengths, strict=True)) / len(rows)
