"""Time LoRA training on SST-2 with clforget, and with transformers' Trainer and PEFT, in one run.

All contenders get the same model, rows, batch size, adapter, optimiser settings and number of updates. They take
turns, so a machine that speeds up or slows down does so for all. Only the training loop is timed.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer
from peft import LoraConfig, get_peft_model

import clforget
from clforget.recipe import Recipe
from clforget.registry import Registry
from clforget.retention.scoring import predict, score
from clforget.runner.loading import load_model
from clforget.scenario.experiences import BenchmarkReader
from clforget.training.device import pick_device
from clforget.training.learner import Learner

BATCH_SIZE, MAX_LENGTH, LR, WARMUP = 32, 128, 1e-3, 0.06


class Timing(NamedTuple):
    seconds: float
    accuracy: float
    updates: int


def with_clforget(benchmark: Any, seed: int) -> Timing:
    model, _ = load_model(benchmark, None, None)
    (task,) = BenchmarkReader(benchmark, model, {}, shared_head=False).read({}).tasks
    strategies = Recipe.parse(f"lora(lr={LR})", Registry().strategies).instantiate()
    learner = Learner(model, strategies, seed, pick_device("auto"))
    record = learner.learn(task)
    accuracy = score(task, task.test, predict(learner, task, task.test, probe=False))["accuracy"]
    assert accuracy is not None
    return Timing(record.seconds, accuracy, len(record.losses))


def with_trainer(benchmark: Any, seed: int, *, sampling: str) -> Timing:
    transformers.set_seed(seed)
    model_id = benchmark.description.model.id
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    train, test = (
        [{**tokenizer(text, truncation=True, max_length=MAX_LENGTH), "label": label} for text, label, _ in rows]
        for rows in (benchmark.train_stream[0].dataset, benchmark.test_stream[0].dataset)
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_id, dtype=torch.float32)
    # Our head includes BERT's pooler, so it trains here too.
    pooler = ["pooler"] if model.config.model_type == "bert" else None
    adapter = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=8, modules_to_save=pooler)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            learning_rate=LR,
            warmup_steps=WARMUP,
            train_sampling_strategy=sampling,
            bf16=torch.cuda.is_available(),
            dataloader_pin_memory=torch.cuda.is_available(),
            seed=seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            get_peft_model(model, adapter), arguments, train_dataset=train, processing_class=tokenizer
        )
        trainer.remove_callback(transformers.PrinterCallback)
        started = time.perf_counter()
        updates = trainer.train().global_step
        seconds = time.perf_counter() - started
        trainer.args.train_sampling_strategy = "random"
        answers = trainer.predict(test)
    return Timing(seconds, float((answers.predictions.argmax(1) == answers.label_ids).mean()), updates)


CONTENDERS: dict[str, Callable[[Any, int], Timing]] = {
    "Trainer with PEFT": partial(with_trainer, sampling="random"),
    "the same, grouped by length": partial(with_trainer, sampling="group_by_length"),
    "clforget": with_clforget,
}


def main(
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    rows: int = 1600,
    rounds: int = 3,
    data_root: Annotated[Path | None, typer.Option(help="A local mirror of hub data sets.")] = None,
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sst2 = {"data": {"hub": "nyu-mll/glue", "config": "sst2", "test": "validation"}, "input": "sentence"}
    train = {"epochs": 1, "batch_size": BATCH_SIZE, "max_length": MAX_LENGTH, "head_lr": LR, "warmup": WARMUP}
    scenario = {"model": model, "train": train, "tasks": [{**sst2, "limit": {"train": rows}}]}
    benchmark = clforget.benchmark(scenario, data_root=data_root)

    timings: dict[str, list[Timing]] = {name: [] for name in CONTENDERS}
    for seed in range(rounds):
        for name, contender in CONTENDERS.items():
            timings[name].append(contender(benchmark, seed))

    print(f"LoRA on SST-2, {model}, {pick_device('auto')}, {torch.get_num_threads()} threads, {rounds} rounds")
    print(f"{'':30}{'updates':>8}{'median s':>10}{'range s':>14}{'speed':>8}{'accuracy':>10}")
    baseline = statistics.median(timing.seconds for timing in timings["Trainer with PEFT"])
    for name, own in timings.items():
        seconds = [timing.seconds for timing in own]
        median, spread = statistics.median(seconds), f"{min(seconds):.1f}–{max(seconds):.1f}"
        accuracy = statistics.fmean(timing.accuracy for timing in own)
        print(f"{name:30}{own[0].updates:8}{median:10.1f}{spread:>14}{baseline / median:7.2f}×{accuracy:10.1%}")


if __name__ == "__main__":
    typer.run(main)
