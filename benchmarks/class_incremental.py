"""Banking77's classes in seven steps on one head, beside training on all of them at once, on the same rows.

The bound's learning rate is chosen on validation rows, and `replay` gets that rate too.
analytic's defaults were chosen on other data, with tuning/analytic.py.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas
from record import Record, spread, table
from recorded_runs import by_strategy, metric, score, study, tuned

from clforget.runner.request import prepare_data
from clforget.scenario.loader import load_scenario

MODEL = {"id": "sentence-transformers/all-MiniLM-L6-v2", "pooling": "sentence"}
#: The validation rows, five of each class, choose the bound's rate.
TASK = {"data": {"hub": "PolyAI/banking77"}, "limit": {"shots": 20, "validation": 5 * 77, "test": 1540}}
RATES = {f"naive+train(lr={lr})": lr for lr in (1e-4, 2e-4)}
#: With the texts that each keeps.
STRATEGIES = {"replay(per_batch=16)": "500", "analytic": "None", "lora+ranpac": "None", "ncm": "None"}


@cache
def sampled() -> dict[str, str]:
    """The rows in files of their own. A limit would draw other rows once the classes are cut."""
    (task,) = prepare_data(load_scenario({"model": MODEL, "tasks": [TASK]}), None).tasks
    (folder := Path("runs", "rows").resolve()).mkdir(parents=True, exist_ok=True)
    files = {split: str(folder / f"{split}.parquet") for split in ("train", "validation", "test")}
    for split, file in files.items():
        pandas.DataFrame({"text": task.splits[split].texts(), "label": task.splits[split].targets}).to_parquet(file)
    return files


def at_once() -> dict[str, Any]:
    train = {"epochs": 6, "batch_size": 32, "head_lr": 5e-3}
    return {"model": MODEL, "heads": "shared", "train": train, "tasks": [{"name": "all", "data": sampled()}]}


def in_steps(lr: float) -> dict[str, Any]:
    data = {split: sampled()[split] for split in ("train", "test")}
    task = {"name": "all", "data": data, "cut": {"classes": 7, "seed": 0}}
    return {"model": MODEL, "heads": "shared", "train": {"epochs": 3, "head_lr": 5e-3, "lr": lr}, "tasks": [task]}


def tables(record: Record) -> dict[str, str]:
    bound = tuned(record, "at once", at_once, list(RATES))
    steps = study(record, "in steps", partial(in_steps, RATES[bound[0].strategy]), strategies=list(STRATEGIES))
    rows = [["All classes at once, tuned", "All", spread(score(bound, "all"))]]
    for strategy, runs in by_strategy(steps).items():
        rows.append([f"`{strategy.partition('(')[0]}`", STRATEGIES[strategy], spread(metric(runs, "overall_accuracy"))])
    header = ["Strategy", "Texts kept", "Final accuracy, %"]
    return {"new-classes": f"{table(header, rows, text_columns=2)}\n\n{record.provenance()}"}
