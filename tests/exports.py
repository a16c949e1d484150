"""What the tests of exports share: small tasks, the scores of their runs, and the code of a card."""

import json
import re
from contextlib import chdir
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from clforget.evaluation import inference

TRAIN = {"epochs": 1, "batch_size": 6, "lr": 1e-2, "max_length": 12}


@pytest.fixture
def scored_logits(monkeypatch):
    """The latest that each task was scored with."""
    latest, original = {}, inference.logits

    def watched(learner, task, examples):
        found = original(learner, task, examples)
        if examples is task.test:
            latest[task.name] = found
        return found

    monkeypatch.setattr(inference, "logits", watched)
    return latest


def from_card(folder):
    """The names that the card's example leaves behind."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    assert not re.search(r"(import|from) clforget", code)
    Image.new("RGB", (30, 30)).save(folder / "image.png")
    with chdir(folder), torch.no_grad():
        exec(code, names := {})
    (folder / "image.png").unlink()
    return names


def predictions(results, name):
    run = results.runs[0]
    rows = map(json.loads, (results.folder / run.predictions).read_text().splitlines())
    return [row["prediction"] for row in rows if (row["name"], row["after"]) == (name, len(run.order))]


def text_task(name, labels, **keys):
    """With the inputs of its test rows."""
    data = {}
    for split in ("train", "test"):
        rows = [(text, text[-20:].strip(), label) for text, label in tiny.text_rows(12, labels, name + split)]
        data[split] = tiny.write_csv(Path(f"{name}-{split}.csv").resolve(), rows, ("text", "other", "label"))
    return {"name": name, "data": data, **keys}, [row[:-1] for row in rows]


def image_task(**keys):
    """With its test files: for each label one that is stored on its side, one with transparency and one of 16 bits."""
    random, turned = np.random.default_rng(0), Image.Exif()
    turned[0x0112] = 6
    for split, label in product(("train", "test"), "xy"):
        Path(split, label).mkdir(parents=True)
        for number, (shape, dtype) in enumerate([((20, 30, 3), "uint8"), ((20, 20, 4), "uint8"), ((20, 20), "uint16")]):
            image = Image.fromarray(random.integers(np.iinfo(dtype).max, size=shape, dtype=dtype))
            image.save(f"{split}/{label}/{number}.png", **({} if number else {"exif": turned}))
    task = {"name": "seen", "kind": "image-classification", "data": {"train": "train", "test": "test"}}
    return task | keys, sorted(Path("test").resolve().glob("*/*"))


def text_model(family):
    save = tiny.save_generative_model if family in ("gpt2", "llama", "t5") else tiny.save_text_model
    folder = Path("base").resolve()
    return tiny.save_masked_model(folder) if family == "masked" else save(folder, family)
