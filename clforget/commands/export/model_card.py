"""The model card: what the model is, how to call it, and what it retained."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from clforget.commands.export.usage_code import card_code
from clforget.reporting.formatting import MISSING, ScoreFormat, metric_label
from clforget.tracking.atomic_io import safe_name
from clforget.tracking.results import Results, RunResult

MOST_IN_A_TAG = 5000


def model_card(results: Results, run: RunResult, about: Mapping[str, Any]) -> str:
    """`about` is the content of `clforget.json`, with the details for the code."""
    learnt = about["tasks"]
    library = (
        "peft" if about["adapter"] else "sentence-transformers" if about["card"] == "sentences" else "transformers"
    )
    front = {"library_name": library, "tags": ["clforget", "continual-learning"]}
    if not about["base"]["local"]:  # the hub refuses a folder here
        front["base_model"] = about["base"]["id"]
    rows = []
    for name, series in run.scores.items():
        if (name in learnt or name not in run.order) and set(series[: len(learnt) + 1]) != {None}:
            scores = map(ScoreFormat.of(results, f"score/{name}").number, series[: len(learnt) + 1])
            metric = metric_label(results, results.score_metrics[name])
            rows.append([escaped(name) + " (probe)" * (name not in learnt), escaped(metric), *scores])
    headings = ["", "Score", "Base model", *(f"After {escaped(name)}" for name in learnt)]
    table = [headings, ["---", "---", *["--:"] * (len(learnt) + 1)], *rows]
    if all(row[2] == MISSING for row in rows):  # the base model has no head to score
        table = [[*row[:2], *row[3:]] for row in table]
    is_shared = results.shares_head(about["task"])
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# {escaped(about['scenario'])}" + f": {escaped(about['task'])}" * (not is_shared),
        description(results, about),
        "## Use",
        f"```python\n{card_code(about)}```",
        "## What it retained",
        "Scores on test rows, in this one run."
        + " Each task was scored with its own head, if it has one." * (not is_shared),
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    return "\n\n".join(parts) + "\n"


def description(results: Results, about: Mapping[str, Any]) -> str:
    answered = "all of those tasks with one head" if results.shares_head(about["task"]) else escaped(about["task"])
    return (
        f"This is {escaped(about['base']['id'].removeprefix('./'))}, trained with clforget on "
        f"{escaped(', then '.join(about['tasks']))}, by the strategy {escaped(about['strategy'])} with seed "
        f"{about['seed']}. It answers {answered}."
    )


def registry_tags(results: Results, run: RunResult, about: Mapping[str, Any]) -> dict[str, str]:
    """The scores are those of the exported weights, on test rows."""
    learnt = about["tasks"]
    tags = {"strategy": run.strategy, "seed": str(run.seed), "base_model": about["base"]["id"], "task": about["task"]}
    for name, series in run.scores.items():
        if name in learnt or name not in run.order:
            if (score := series[len(learnt)]) is not None:
                tags[f"score/{safe_name(name)}/{safe_name(results.score_metrics[name])}"] = f"{score:.6g}"
            if source := results.data.get(name, {}).get("source"):
                tags[f"dataset/{safe_name(name)}"] = source
    return {key: value[:MOST_IN_A_TAG] for key, value in tags.items()}


def escaped(text: str) -> str:
    """So that a name is neither Markdown nor HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
