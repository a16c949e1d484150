"""New classes on one head, beside training on all of them at once, on the same rows.

The bound's learning rate is chosen on validation rows, and the methods that train all weights get that rate too.
analytic's defaults were chosen on other data, with tuning/analytic.py.
"""

import argparse
import os
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import pandas

import clforget
from clforget.runner.request import prepare_data
from clforget.scenario.loader import load_scenario
from clforget.utils.process import tune_process


class Setting(NamedTuple):
    model: dict[str, Any]
    task: dict[str, Any]
    classes: int
    steps: int
    rates: tuple[float, ...]
    #: Of each class: the rows to train on, and those held out to choose the bound's rate.
    rows: tuple[int, int] = (20, 5)


FILES = Path(os.environ.get("CLFORGET_DATA_ROOT", "."), "files").resolve()
MINILM = {"id": "sentence-transformers/all-MiniLM-L6-v2", "pooling": "sentence"}
DISTILBERT = {"id": "distilbert/distilbert-base-uncased"}
BANKING = {"data": {"hub": "PolyAI/banking77"}}
HWU = {"data": {"hub": "DeepPavlov/hwu64"}, "input": "utterance"}
CIFAR = {
    "kind": "image-classification",
    "data": {"train": str(FILES / "cifar100")},
    "input": "img",
    "target": "fine_label",
}
SETTINGS = {
    "banking77-minilm": Setting(MINILM, BANKING, 77, 7, (5e-5, 1e-4, 2e-4)),
    "hwu64-minilm": Setting(MINILM, HWU, 64, 8, (5e-5, 1e-4, 2e-4)),
    "banking77-distilbert": Setting(DISTILBERT, BANKING, 77, 7, (1e-4, 2e-4)),
    "hwu64-distilbert": Setting(DISTILBERT, HWU, 64, 8, (1e-4, 2e-4)),
    "cifar100-dinov2": Setting(
        {"id": "facebook/dinov2-small", "image_size": 56}, CIFAR, 100, 5, (3e-6, 1e-5, 3e-5), (18, 4)
    ),
}
AT_ONCE, IN_STEPS = {"epochs": 6, "batch_size": 32, "head_lr": 5e-3}, {"epochs": 3, "head_lr": 5e-3}
MOST_TEST_ROWS = 1540
RIVALS = {
    "ncm": "ncm",
    "ranpac": "lora+ranpac",
    "replay": "replay(per_batch=16)",
    "derpp": "derpp",
    "er_ace": "er_ace(per_batch=16)",
}


def sampled(setting: Setting, folder: Path) -> dict[str, Any]:
    """The task, with its rows in files of their own. A limit would draw other rows once the classes are cut."""
    shots, held_out = setting.rows
    limit = {"shots": shots, "validation": held_out * setting.classes, "test": MOST_TEST_ROWS}
    scenario = load_scenario({"model": setting.model, "tasks": [setting.task | {"limit": limit}]})
    (task,) = prepare_data(scenario, None).tasks
    folder.mkdir(parents=True, exist_ok=True)
    column, data = task.config.task_kind.modality, {}
    for split in ("train", "validation", "test"):
        rows, data[split] = task.splits[split], str(folder / f"{split}.parquet")
        inputs = rows.texts() if column == "text" else list(map(rows.image_bytes, range(len(rows))))
        pandas.DataFrame({column: inputs, "label": rows.targets}).to_parquet(data[split])
    return {"name": "all", "kind": task.config.kind, "data": data}


def compare(name: str, arguments: argparse.Namespace) -> dict[str, list[float]]:
    setting, out, seeds = SETTINGS[name], Path("runs", "class-incremental", name).resolve(), arguments.seeds
    task, model = sampled(setting, out / "rows"), setting.model | {"precision": arguments.precision}

    def run(part: str, keys: dict[str, Any], strategies: list[str], seeds: list[int]) -> list[Any]:
        scenario = {"name": f"{name}-{part}", "model": model, "heads": "shared", **keys}
        return clforget.run(
            scenario, strategies=strategies, seeds=seeds, out=out / part, workers=arguments.workers
        ).runs

    at_once, rates = {"tasks": [task], "train": AT_ONCE}, {f"naive+train(lr={lr})": lr for lr in setting.rates}
    trials = run("bound", at_once, list(rates), seeds[:1])
    best = max(range(len(trials)), key=lambda trial: trials[trial].validation_scores["all"])
    print(name, {own.strategy: own.validation_scores["all"] for own in trials}, flush=True)
    found = {"All classes at once": [own.scores["all"][-1] for own in run("bound", at_once, [[*rates][best]], seeds)]}
    data = {split: task["data"][split] for split in ("train", "test")}
    cut = task | {"data": data, "cut": {"classes": setting.steps, "seed": 0}}
    in_steps = {"tasks": [cut], "train": IN_STEPS | {"lr": setting.rates[best]}}
    for label in arguments.methods:
        runs = run("steps", in_steps, [RIVALS.get(label, label)], seeds[:1] if label in RIVALS else seeds)
        found[label] = [own.metrics["overall_accuracy"] for own in runs]
    return found


def cell(values: list[float]) -> str:
    return f"{100 * fmean(values):.1f}" + (f" ± {100 * stdev(values):.1f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("--methods", nargs="*", default=["analytic", *RIVALS])
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--precision", default="bf16", help="fp32 is faster on a CPU without bf16")
    arguments = parser.parse_args()
    tune_process()
    columns = {name: compare(name, arguments) for name in arguments.settings}
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for label in next(iter(columns.values())):
        print(f"| {label} | {' | '.join(cell(found[label]) for found in columns.values())} |")


if __name__ == "__main__":
    main()
