"""The model card: what the model is, how to call it, and what it retained."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from clforget.commands.export.usage_code import card_code
from clforget.reporting.formatting import ScoreFormat
from clforget.tracking.results import Results, RunResult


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
        if name in learnt or name not in run.order:
            scores = map(ScoreFormat.of(results, f"score/{name}").number, series[: len(learnt) + 1])
            metric = results.score_metrics[name] + " (%)" * ScoreFormat.of(results, f"score/{name}").percent
            rows.append([escaped(name) + " (probe)" * (name not in learnt), escaped(metric), *scores])
    headings = ["", "Score", "Base model", *(f"After {escaped(name)}" for name in learnt)]
    table = [headings, ["---", "---", *["--:"] * (len(learnt) + 1)], *rows]
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# {escaped(about['scenario'])}: {escaped(about['task'])}",
        f"This is {escaped(about['base']['id'].removeprefix('./'))}, trained with clforget on "
        f"{escaped(', then '.join(learnt))}, by the strategy {escaped(about['strategy'])} with seed "
        f"{about['seed']}. It answers {escaped(about['task'])}.",
        "## Use",
        f"```python\n{card_code(about)}```",
        "## What it retained",
        "Scores on test rows, in this one run. Each task was scored with its own head, if it has one.",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    return "\n\n".join(parts) + "\n"


def escaped(text: str) -> str:
    """So that a name is neither Markdown nor HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
