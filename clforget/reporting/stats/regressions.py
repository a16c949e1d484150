"""The test examples that a model answered well at one point and worse at another."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from clforget.evaluation.scoring import Predictions
from clforget.kinds.lm_eval import FORM, Aggregate
from clforget.tasks.metrics import text_scores
from clforget.tasks.metrics.scores import NOTABLE_DRIFT
from clforget.tasks.task import SHOWN_FORMS, Task
from clforget.utils.rng import RngStream

LONGEST_SHOWN = 400
THUMBNAIL = (64, 64)
#: A prediction in any other form is right or wrong.
GRADED = ("number", "likelihood", "text", "ranks")


def changes(task: Task, before: Predictions, after: Predictions, most_shown: int) -> dict[str, Any]:
    """How many got worse and better, and the worst. With labels, worse is from right to wrong."""
    gains = gains_of(task, before, after)
    worst = [row for row in np.argsort(gains, kind="stable")[:most_shown].tolist() if gains[row] < 0]
    form = _shown_form(task)
    return {
        "name": task.name,
        "right_or_wrong": form not in (*GRADED, FORM),
        "count": len(gains),
        "worse": int((gains < 0).sum()),
        "better": int((gains > 0).sum()),
        "examples": [
            {
                "id": task.test[row].id,
                **_shown_input(task, row),
                "target": _as_text(task.test[row].target) if form != "likelihood" else "",
                "before": _as_text(before[form][row]),
                "after": _as_text(after[form][row]),
            }
            for row in worst
        ],
    }


def gains_of(task: Task, before: Predictions, after: Predictions) -> np.ndarray:
    """For each test example, how much better `after` answers it."""
    return _qualities(task, after) - _qualities(task, before)


def _shown_form(task: Task) -> str:
    return SHOWN_FORMS.get(task.metrics[0].form, task.metrics[0].form)


def _qualities(task: Task, predictions: Predictions) -> np.ndarray:
    if task.metrics[0].form == "divergence":  # any training moves every answer a little
        drifts = np.array([answer["kl"] / answer["tokens"] for answer in predictions["divergence"]])
        return -drifts * (drifts > NOTABLE_DRIFT)
    if isinstance(score := task.metrics[0].compute, Aggregate):
        return np.array(list(map(score.quality, predictions[task.metrics[0].form])))
    form = _shown_form(task)
    pairs = zip((example.target for example in task.test), predictions[form], strict=True)
    if form not in GRADED:
        return np.array([_plain(target) == _plain(answer) for target, answer in pairs], dtype=float)
    if form == "number":
        return np.array([-abs(target - answer) for target, answer in pairs])
    if form == "ranks":  # the gain of the first ten, so that a move far down the list is none
        return np.array([sum(1 / np.log2(1 + rank) for rank in sorted(ranks) if rank <= 10) for _, ranks in pairs])
    if form == "likelihood":
        return np.array([-answer["nll"] / max(1, answer["tokens"]) for _, answer in pairs])
    # An exact match counts too, since ROUGE ignores letter case and punctuation.
    return np.array([text_scores.rouge([t], [a], "L") + text_scores.exact_match([t], [a]) for t, a in pairs])


def _plain(value: Any) -> Any:
    """A stored prediction has lists where its target has tuples."""
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _shown_input(task: Task, row: int) -> dict[str, str]:
    with RngStream("reading").active():
        original = task.originals[row]
    if not isinstance(original, torch.Tensor | np.ndarray):
        return {"text": _as_text(original)}
    pixels = torch.as_tensor(original).float()
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        return {"text": _as_text(tuple(pixels.flatten()[:12].tolist()))}
    shades = 255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12)
    image = Image.fromarray(shades.expand(3, -1, -1).permute(1, 2, 0).byte().numpy())
    image.thumbnail(THUMBNAIL)
    image.save(png := io.BytesIO(), "PNG")
    return {"png": base64.b64encode(png.getvalue()).decode()}


def _as_text(value: Any) -> str:
    if isinstance(value, dict) and "nll" in value:
        return f"{value['nll'] / max(1, value['tokens']):.2f} nats a token"
    if isinstance(value, dict):
        return _as_text([f"{name}: {_as_text(own)}" for name, own in value.items()])
    if isinstance(value, float):
        return f"{value:.3g}"
    text = " | ".join(map(_as_text, value)) if isinstance(value, tuple | list) else str(value)
    return text if len(text) <= LONGEST_SHOWN else text[:LONGEST_SHOWN] + "…"
