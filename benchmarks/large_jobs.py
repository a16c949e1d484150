"""What `large.py` measures, each in a new process."""

import logging
import os
import resource
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import mlflow
import psutil
import torch
import transformers
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import clforget
import clforget.runner.run_all
from clforget.commands.check import check_in_this_process
from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.shared_weights import bytes_of
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.runner.model_loading import load_model
from clforget.scenario.avalanche.from_benchmark import BenchmarkReader
from clforget.tasks.task import Task
from clforget.training.learner import Learner
from clforget.utils.device import pick_device
from clforget.utils.process import release_free_memory, tune_process

TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL's defaults": {},
    "TRL without checkpointing": {"gradient_checkpointing": False},
    "TRL packed": {"gradient_checkpointing": False, "packing": True, "per_device_train_batch_size": 1},
    "TRL grouped": {"gradient_checkpointing": False, "train_sampling_strategy": "group_by_length"},
}
RANK, LR = 8, 1e-4

import_bitsandbytes()


def peak_of(work: Callable[[], Any]) -> tuple[Any, int]:
    """Its result, and the most memory that it added. On a CPU, files that are mapped do not count."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), torch.cuda.max_memory_allocated() - before
    process, done = psutil.Process(), threading.Event()
    release_free_memory()
    seen = [(info := process.memory_info()).rss - info.shared]

    def watch() -> None:
        while not done.wait(0.01):
            seen.append((info := process.memory_info()).rss - info.shared)

    threading.Thread(target=watch, daemon=True).start()
    result = work()
    done.set()
    return result, max(seen) - seen[0]


def start(folder: str) -> None:
    tune_process()
    os.chdir(folder)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")


def estimated(scenario: dict[str, Any], folder: str) -> dict[str, int]:
    start(folder)
    (estimate,) = check_in_this_process(scenario, None, True, None, None, ())["estimates"].values()
    assert not estimate["cause"], estimate["cause"]
    return {f"estimated {key}": estimate[key] for key in ("memory", "disk")}


def whole_command(scenario: dict[str, Any], folder: str) -> dict[str, int]:
    start(folder)
    mlflow.MlflowClient().search_experiments()  # what the libraries take is not counted
    _, memory = peak_of(lambda: clforget.run(scenario, out="out", quiet=True))
    process = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "memory": memory,
        "process": process,
        "disk": sum(file.stat().st_size for file in Path("out").rglob("*.safetensors")),
        "model": bytes_of(load_model(clforget.benchmark(scenario), None, None)[0].backbone.parameters()),
    }


def applies(contender: str, scenario: dict[str, Any]) -> bool:
    if contender in ("TRL packed", "TRL grouped"):  # neither changes anything for texts of equal length
        return scenario["train"]["batch_size"] > 1
    return contender != "TRL without checkpointing" or not scenario["train"].get("gradient_checkpointing")


def timed(contender: str, scenario: dict[str, Any], folder: str, profile: bool) -> tuple[float, int, float]:
    """The seconds of one epoch after a short warm-up, its memory beyond the weights, and its mean loss."""
    start(folder)
    benchmark = clforget.benchmark(scenario)
    model, _ = load_model(benchmark, None, None)
    (task,) = BenchmarkReader(benchmark, model, {}, shared_head=False).task_sequence().tasks
    if contender == "clforget":
        spec = StrategySpec.parse(f"lora(rank={RANK}, targets='all-linear', lr={LR})", Registry().strategies)
        learner = Learner(model, spec.instantiate(), 0, pick_device("auto"))
        learner.learn(replace(task, name="warm-up", train=_short(task)))

        def epoch() -> float:
            return fmean(terms["task"] for terms in learner.learn(task, _lap).losses)
    else:
        del model
        epoch = _trl(scenario["model"]["id"], task, TRL_SETTINGS[contender])
    started = time.perf_counter()
    with torch.profiler.profile() if profile else nullcontext() as profiler:
        loss, peak = peak_of(epoch)
    if profiler:
        operations = sorted(profiler.key_averages(), key=lambda own: -own.self_cpu_time_total)
        total = sum(own.self_cpu_time_total for own in operations)
        print(*(f"{own.key} {own.self_cpu_time_total / total:.0%}" for own in operations[:12]), sep=", ")
    return _laps[-1] - started, peak, loss


#: When each update ended.
_laps: list[float] = []


def _lap(*_: Any, **__: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    _laps.append(time.perf_counter())


def _short(task: Task) -> list[Any]:
    example = task.train[0]
    (sequence,) = example.input.sequences
    short = sequence._replace(ids=sequence.ids[:32], reads=sequence.reads[:1] * 0, targets=sequence.targets[:1])
    return task.examples([example.input._replace(sequences=(short,))], [example.target], ["short"])


def _trl(model_id: str, task: Task, settings: dict[str, Any]) -> Callable[[], float]:
    datasets.disable_progress_bars()
    rows = []
    for (sequence,) in (example.input.sequences for example in task.train):
        ids, answer = [*sequence.ids.tolist(), int(sequence.targets[-1])], len(sequence.targets)
        rows.append({"input_ids": ids, "completion_mask": [0] * (len(ids) - answer) + [1] * answer})
    common: dict[str, Any] = {
        "per_device_train_batch_size": task.settings.batch_size,
        "max_length": max(task.settings.max_length or 0, *(len(row["input_ids"]) for row in rows)),
    }
    arguments = SFTConfig(
        "trl",
        num_train_epochs=1,
        learning_rate=LR,
        completion_only_loss=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **common | settings,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.bfloat16)
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=LoraConfig(r=RANK, target_modules="all-linear"),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(type("Laps", (transformers.TrainerCallback,), {"on_step_end": _lap})())
    warm_up = torch.tensor([rows[0]["input_ids"][:32]], device=model.device)
    model(input_ids=warm_up, labels=warm_up).loss.backward()
    model.zero_grad()

    def epoch() -> float:
        return trainer.train().training_loss

    return epoch
