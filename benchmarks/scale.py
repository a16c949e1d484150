"""Time and peak memory of a whole command, at one size and at ten times that.

The models are tiny and a task is 20 updates, so what shows is the cost of the rows and the tasks themselves.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import transformers
import typer
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(1000)]
SIZES: dict[str, Any] = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_task(folder: Path, name: str, rows: int) -> dict[str, Any]:
    generator = random.Random(name)
    with (folder / f"{name}.csv").open("w") as file:
        print("text,label", file=file)
        for row in range(rows):
            print(" ".join(generator.choices(WORDS, k=generator.randint(5, 35))), row % 4, sep=",", file=file)
    return {"name": name, "data": {"train": f"{name}.csv", "holdout": 0.1}}


def save_text_model(folder: Path) -> None:
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder / "model")
    config = transformers.BertConfig(vocab_size=len(WORDS), intermediate_size=64, **SIZES)
    transformers.BertModel(config).save_pretrained(folder / "model")


def texts(folder: Path, count: int) -> list[dict[str, Any]]:
    save_text_model(folder)
    return [text_task(folder, "texts", count)]


def tasks(folder: Path, count: int) -> list[dict[str, Any]]:
    save_text_model(folder)
    return [text_task(folder, f"task-{number}", 500) for number in range(count)]


def images(folder: Path, count: int) -> list[dict[str, Any]]:
    """As the model reads it, each takes 0.6 MB."""
    transformers.ViTImageProcessor().save_pretrained(folder / "model")
    config = transformers.Dinov2Config(image_size=224, patch_size=56, **SIZES)
    transformers.Dinov2Model(config).save_pretrained(folder / "model")
    generator = np.random.default_rng(0)
    for number in range(count):
        (label := folder / "images" / str(number % 4)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(label / f"{number}.png")
    return [{"kind": "image-classification", "data": {"train": "images", "holdout": 0.1}}]


CASES: dict[str, tuple[Callable[[Path, int], list[dict[str, Any]]], int]] = {
    "texts": (texts, 1_000_000),
    "images": (images, 50_000),
    "tasks": (tasks, 100),
}


def measure(case: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scenario = {"model": "model", "train": {"updates": 20}, "tasks": CASES[case][0](folder, count)}
        (folder / "scale.yaml").write_text(json.dumps(scenario | {"strategies": ["ewc"]}))
        command, started = [sys.executable, "-m", "clforget", "run", "scale.yaml"], time.perf_counter()
        with (folder / "log").open("w") as log:
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log).pid, 0)
        seconds = time.perf_counter() - started
        if status:
            raise SystemExit((folder / "log").read_text())
    print(f"{count:>10,} {case:8}{seconds:8.0f} s{usage.ru_maxrss / 1e3:8.0f} MB", flush=True)


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(CASES)}.")] = None,
    shares: Annotated[list[float] | None, typer.Option("--share", help="Of the full size; 0.1 and 1.")] = None,
) -> None:
    transformers.logging.disable_progress_bar()
    for case in cases or CASES:
        for share in shares or (0.1, 1):
            measure(case, round(share * CASES[case][1]))


if __name__ == "__main__":
    typer.run(main)
