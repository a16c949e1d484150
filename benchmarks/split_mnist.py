"""Split MNIST in the three settings of van de Ven et al. (2022), as Avalanche benchmarks on an MLP.

The model, the training and each strategy's options are the authors', except that EWC's Fisher is of 1,000 images a
task and not of all. As in their code, the seed also deals the digits out, and one Adam serves all tasks.
"""

from collections.abc import Iterable
from functools import partial
from statistics import stdev
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from record import SEEDS, Record, data_root, spread, table
from torch import nn

import clforget

SETTINGS = ("task", "domain", "class")
PUBLISHED = {
    "No strategy": (84.3, 60.1, 19.9),
    "EWC": (99.1, 63.0, 20.6),
    "LwF": (99.6, 71.2, 21.9),
    "A-GEM": (98.5, 87.7, 65.1),
    "Joint training": (99.7, 98.6, 98.2),
}
EWC_STRENGTHS = {"task": 1e5, "domain": 1e10, "class": 1e9}
#: For a figure whose first seeds have a standard deviation of over a point, as the pairing of the digits can cause.
MORE_SEEDS = range(10)
LR = 1e-3
TRAIN = {"batch_size": 128, "schedule": "constant", "warmup": 0, "clip": None}


class OneAdam(clforget.Strategy):
    """It makes the updates itself, since clforget's loop starts a fresh optimiser for each task."""

    name = "one_adam"

    @clforget.hookimpl
    def before_task(self, run: clforget.Run, task: clforget.Task) -> None:
        head: Any = run.head(task)
        if len(run.tasks) == 1:
            self.adam = torch.optim.Adam(run.backbone.parameters(), LR, fused=True)
        if own := list(head.parameters()):
            self.adam.add_param_group({"params": own})

    @clforget.hookimpl
    def before_update(self) -> None:
        self.adam.step()
        self.adam.zero_grad()


def strategy_for(method: str, setting: str) -> str:
    own = {
        "No strategy": "naive",
        "EWC": f"ewc(strength={EWC_STRENGTHS[setting]}, fisher='exact', samples=1000, separate=True)",
        "LwF": "lwf",
        "A-GEM": "agem(size=1000, samples=128)",
        "Joint training": "joint",
    }[method]
    return own if method == "Joint training" else f"{own}+one_adam"


def benchmark(setting: str, seed: int) -> Any:
    """Each experience has tensors of its own, since reading a subset of a subset would take most of a step."""
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute

    arrays = dict(np.load(data_root() / "files" / "mnist" / "mnist.npz"))
    places = np.random.RandomState(seed).permutation(10) if seed else np.arange(10)

    def experience(split: str, task: int) -> Any:
        classes = places[arrays[f"y_{split}"]]
        own = classes // 2 == task
        images = torch.tensor(arrays[f"x_{split}"][own]).flatten(1) / 255
        targets = (classes[own] % 2 if setting == "domain" else classes[own]).tolist()
        task_labels = [task * (setting == "task")] * len(targets)
        attributes = [DataAttribute(targets, "targets"), DataAttribute(task_labels, "targets_task_labels")]
        return AvalancheDataset(
            torch.utils.data.TensorDataset(images, torch.tensor(targets)), data_attributes=attributes
        )

    return benchmark_from_datasets(**{split: [experience(split, n) for n in range(5)] for split in ("train", "test")})


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, outputs))


def accuracy(strategy: str, setting: str, seed: int, updates: int = 2000) -> float:
    """The mean over the five tasks, at the end."""
    torch.set_flush_denormal(True)  # Adam's moments decay that far, and a CPU is then many times slower
    optimizer = {"optimizer": "sgd", "lr": 0} if OneAdam.name in strategy else {"optimizer": "adam", "lr": LR}
    with TemporaryDirectory() as out:
        (run,) = clforget.run(
            benchmark(setting, seed),
            model=partial(mlp, 2 if setting == "domain" else 10),
            head="4" if setting == "task" else None,
            strategies=[strategy],
            seeds=[seed],
            train={**TRAIN, **optimizer, "updates": updates},
            plugins=[OneAdam],
            out=out,
            quiet=True,
        ).runs
    return run.metrics["average"] or 0.0


def cell(record: Record, strategy: str, setting: str) -> str:
    def over(seeds: Iterable[int]) -> list[float]:
        return [record(f"{setting} {strategy} {seed}", partial(accuracy, strategy, setting, seed)) for seed in seeds]

    return f"{spread(over(MORE_SEEDS))} †" if stdev(over(SEEDS)) > 0.01 else spread(over(SEEDS))


def tables(record: Record) -> dict[str, str]:
    rows = []
    for method, published in PUBLISHED.items():
        cells = [method]
        for setting, theirs in zip(SETTINGS, published, strict=True):
            cells += [cell(record, strategy_for(method, setting), setting), f"{theirs:.1f}"]
        rows.append(cells)
    rows.append(["No strategy, with a fresh Adam for each task", cell(record, "naive", "task"), *[""] * 5])
    header = [name for setting in SETTINGS for name in (f"{setting.title()}-incremental", "Published")]
    return {"split-mnist": f"{table(['Accuracy, %', *header], rows)}\n\n{record.provenance()}"}
