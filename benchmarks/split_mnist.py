"""Split MNIST as a stock Avalanche benchmark on an MLP: five tasks of two digits, with one head and with task ids."""

import io
import os
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn

import clforget

STRATEGIES = {
    "one head": ["naive", "ewc", "si", "replay(per_batch=64)"],
    "task ids": ["naive", "ewc", "si", "si(xi=0.1)"],
}
TRAIN = {"optimizer": "adam", "lr": 1e-3, "head_lr": 1e-3, "batch_size": 64, "schedule": "constant", "warmup": 0}


def split(file: Path) -> Any:
    rows = pq.read_table(file).to_pydict()
    pixels = np.stack([np.asarray(Image.open(io.BytesIO(image["bytes"]))) for image in rows["image"]])
    dataset: Any = torch.utils.data.TensorDataset(torch.tensor(pixels / 255).float(), torch.tensor(rows["label"]))
    dataset.targets = rows["label"]
    return dataset


def averages(mirror: Path, epochs: int = 10, seeds: tuple[int, ...] = (0,)) -> dict[str, dict[str, float]]:
    from avalanche.benchmarks import nc_benchmark

    splits = [split(mirror / "ylecun" / "mnist" / f"{name}.parquet") for name in ("train", "test")]
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    table = {}
    for setting, strategies in STRATEGIES.items():
        task_ids = setting == "task ids"
        with TemporaryDirectory() as out:
            runs = clforget.run(
                nc_benchmark(*splits, 5, task_labels=task_ids, shuffle=False),
                model=nn.Sequential(*layers),
                head="5" if task_ids else None,
                strategies=strategies,
                seeds=seeds,
                train={**TRAIN, "epochs": epochs, "clip": None},
                out=out,
                quiet=True,
            ).runs
        table[setting] = {s: fmean(r.metrics["average"] or 0 for r in runs if r.strategy == s) for s in strategies}
    return table


if __name__ == "__main__":
    for setting, by_strategy in averages(Path(os.environ["CLFORGET_DATA_ROOT"]), seeds=(0, 1, 2)).items():
        print(setting, *(f"{strategy} {average:.1%}" for strategy, average in by_strategy.items()), sep=" | ")
