"""What a finished run leaves beside `results.json`: every prediction, and the evidence for its intervals."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from clforget.evaluation.inference import decoding_for
from clforget.evaluation.scoring import Predictions
from clforget.models.base import Pretrained
from clforget.models.hf.generation import GenerativeModel
from clforget.models.torch_module import PlainModel
from clforget.reporting.stats.evidence_file import FORMAT
from clforget.reporting.stats.summaries import Series, evidence_of
from clforget.runner.diagnostics import spread
from clforget.scenario.avalanche.from_benchmark import TaskSequence
from clforget.tasks.task import SHARED_HEAD, Example, Task
from clforget.tracking.atomic_io import safe_name, write_checked
from clforget.tracking.results import RunResult, write_predictions

SAMPLES = 8


def keep_records(
    result: RunResult, sequence: TaskSequence, series: Series, leaked: Series, out: Path, *, texts: bool
) -> None:
    """`leaked` has the answers to the test rows that do not count. Without `texts`, no example's text is written."""
    name = f"{safe_name(result.strategy)}-{result.seed}-{result.key[:8]}"
    written = [task for task in series if texts and "text" in task.forms and task.test]
    result.samples = {task.name: _samples(task, series[task]) for task in written}
    result.predictions, result.evidence = f"predictions/{name}.jsonl", f"evidence/{name}.json"
    write_predictions(out / result.predictions, _prediction_rows(series, leaked, texts=texts))
    evidence = evidence_of(result, sequence, series)
    for changes in () if texts else evidence["changes"]:
        changes["examples"] = []
    write_checked(out / result.evidence, FORMAT, evidence)


def has_texts(task: Task) -> bool:
    """Whether its targets and predictions are texts of the examples', and not labels or numbers."""
    return not task.labels and not set(task.kind.forms) <= {"number", "likelihood"}


def describe_data(model: Pretrained, task: Task) -> dict[str, Any]:
    """See `Results.data`."""
    splits = {"train": task.train if type(task.train) is list else [], "test": task.test}  # its rows may be gone
    uses_own = task.head == SHARED_HEAD and not isinstance(model, PlainModel)
    return {
        "test": len(task.test),
        "leaked": len(task.leaked),
        "cut": {split: fmean(map(model.was_truncated, rows)) for split, rows in splits.items() if rows},
        "source": task.source,
        "head": task.head,
        "labels": list(task.labels),
        "head_came_with": list(model.pretrained_head.labels) if model.pretrained_head and uses_own else [],
    }


def asking_of(model: Pretrained, task: Task) -> dict[str, Any] | None:
    """How a task is put into words, and how its answers are decoded."""
    examples = task.test or task.leaked
    if task.prompt is None or not examples or not isinstance(model, GenerativeModel):
        return None
    decoding = asdict(decoding_for(model, task, examples)) if task.predicts_tokens else None
    # Unless the task is `limited`, max_new_tokens only goes by its references, and is no setting of the model's.
    return {"prompt": task.prompt.as_json(), "decoding": decoding, "limited": task.decoding.max_new_tokens is not None}


def _samples(task: Task, answers: Sequence[Predictions | None]) -> list[dict[str, Any]]:
    written = [predictions["text"] for predictions in answers if predictions]
    return [
        {
            "id": example.id,
            "prompt": str(example.input.original),
            "references": list(example.target),
            "outputs": [texts[task.test.index(example)] for texts in written],
        }
        for example in spread(task.test, SAMPLES)
    ]


def _prediction_rows(series: Series, leaked: Series, *, texts: bool) -> Iterator[dict[str, Any]]:
    """Rows that do not count keep their places among the others, as in the test file."""
    for task, answers in series.items():
        withheld = dict.fromkeys(("target", "prediction") if has_texts(task) and not texts else ())
        for position, predictions in enumerate(answers):
            others = _answered(task.leaked, leaked[task][position], leaked=True) if task.leaked else ()
            for row in heapq.merge(_answered(task.test, predictions), others, key=_place):
                yield {"name": task.name, "after": position, **row, **withheld}


def _answered(examples: Sequence[Example], predictions: Predictions | None, **more: Any) -> Iterator[dict[str, Any]]:
    for index, example in enumerate(examples if predictions else ()):
        row = {"id": example.id, "target": example.target}
        for form, values in (predictions or {}).items():
            key = form if form == "probabilities" else "prediction"
            row |= values[index] if form in ("likelihood", "divergence") else {key: values[index]}
        yield row | more


def _place(row: dict[str, Any]) -> tuple[str, int]:
    """An id ends in the row's number in its file, unless it is an image's path."""
    file, _, number = row["id"].rpartition(":")
    return (file, int(number)) if number.isdecimal() else (row["id"], 0)
