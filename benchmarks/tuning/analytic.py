"""The trials from which analytic's defaults were chosen. They read no intents and no CIFAR-100.

The classes are GoEmotions' short comments with one emotion, the types of CrossNER's mentions, and CIFAR-10's.
"""

import os
import sys
from pathlib import Path
from typing import Any

import pandas
from seqeval.metrics.sequence_labeling import get_entities

import clforget
from clforget.data.readers.conll import parse_conll

FILES, OUT = Path(os.environ.get("CLFORGET_DATA_ROOT", "."), "files"), Path("runs/analytic-tuning").resolve()
TRIALS = ["analytic(lr=0)", *(f"analytic(decay={decay})" for decay in (0, 0.5, 1)), "analytic(scale=5)"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def emotions() -> pandas.DataFrame:
    rows = pandas.read_csv(FILES / "goemotions/train.tsv", sep="\t", names=["text", "label", "id"], quoting=3)
    return rows[~rows.label.str.contains(",") & (rows.label != "27") & (rows.text.str.len() < 70)]  # 27 is neutral


def mentions() -> pandas.DataFrame:
    found = []
    for file in sorted(FILES.glob("crossner/*.conll")):
        table = parse_conll(file.read_text(encoding="utf-8"), file.name, ["words", "tags"], None)
        for words, tags in zip(*table.columns.values(), strict=True):
            found += [(" ".join(words[a : b + 1]), name) for name, a, b in get_entities(tags) if name != "misc"]
    return pandas.DataFrame(found, columns=["text", "label"])


def task_of(name: str, rows: pandas.DataFrame) -> dict[str, Any]:
    """20 rows of each class to train on, and up to 40 others to score."""
    rows = (
        rows.drop_duplicates("text").groupby("label").filter(lambda own: len(own) >= 45).sample(frac=1, random_state=0)
    )
    place, data = (
        rows.groupby("label").cumcount(),
        {split: str(OUT / f"{name}-{split}.csv") for split in ("train", "test")},
    )
    OUT.mkdir(parents=True, exist_ok=True)
    rows[place < 20].to_csv(data["train"])
    rows[place.between(20, 59)].to_csv(data["test"])
    return {"data": data, "cut": {"classes": 6, "seed": 0}}


def main() -> None:
    felt, named = task_of("emotions", emotions()), task_of("mentions", mentions())
    seen = {"kind": "image-classification", "data": {"hub": "uoft-cs/cifar10"}, "input": "img"}
    seen |= {"cut": {"classes": 5}, "limit": {"shots": 60, "test": 140}}
    settings: dict[str, Any] = {
        "cifar10": ({"id": "facebook/dinov2-small", "image_size": 56}, seen),
        "emotions": ({"id": MINILM, "pooling": "sentence"}, felt),
        "mentions": ({"id": MINILM, "pooling": "sentence"}, named),
    }
    for name, (model, task) in settings.items():
        scenario = {"name": name, "model": model | {"precision": "bf16"}, "heads": "shared", "train": {"epochs": 3}}
        for run in clforget.run(scenario | {"tasks": [task]}, strategies=sys.argv[1:] or TRIALS, out=OUT / name).runs:
            print(
                f"{name}, {run.strategy}: {run.metrics['overall_accuracy']:.1%} in {run.train_seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
