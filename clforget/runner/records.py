"""What a finished run leaves beside `results.json`: every prediction, and the evidence for its intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clforget.evidence.summaries import Series, evidence_of
from clforget.models.generative import GenerativeModel
from clforget.models.pretrained import Pretrained
from clforget.retention.inference import decoding_for
from clforget.retention.scoring import Predictions
from clforget.runner.diagnosis import spread
from clforget.scenario.experiences import TaskSequence
from clforget.tasks.task import Task
from clforget.tracking.files import read_if_whole, safe_name, write_checked
from clforget.tracking.results import FORMAT, RunResult, write_predictions

SAMPLES = 8


def keep_records(result: RunResult, sequence: TaskSequence, series: Series, out: Path) -> None:
    name = f"{safe_name(result.strategy)}-{result.seed}-{result.key[:8]}"
    result.samples = {task.name: _samples(task, series[task]) for task in series if "text" in task.forms and task.test}
    result.predictions, result.evidence = f"predictions/{name}.jsonl", f"evidence/{name}.json"
    write_predictions(out / result.predictions, _prediction_rows(series))
    if result.trained_tasks or read_if_whole(out / result.evidence, FORMAT) is None:
        write_checked(out / result.evidence, FORMAT, evidence_of(result, sequence, series))


def asking_of(model: Pretrained, task: Task) -> dict[str, Any] | None:
    """How a task is put into words, and how its answers are decoded."""
    if task.prompt is None or not task.test or not isinstance(model, GenerativeModel):
        return None
    decoding = asdict(decoding_for(model, task, task.test)) if task.kind.per_token else None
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


def _prediction_rows(series: Series) -> Iterator[dict[str, Any]]:
    for task, answers in series.items():
        for position, predictions in enumerate(answers):
            for index, example in enumerate(task.test if predictions else ()):
                row = {"name": task.name, "after": position, "id": example.id, "target": example.target}
                for form, values in (predictions or {}).items():
                    row |= values[index] if form == "likelihood" else {"prediction": values[index]}
                yield row
