"""Each contender does one job on a workload, and says what it took and what came of it."""

import math
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from workloads import LR, WARMUP, Workload

from clforget.evaluation.scoring import predict, score
from clforget.plugin_system.registry import Registry
from clforget.tasks.task import Task
from clforget.training.learner import Learner
from clforget.training.loop import Loop
from clforget.training.no_grad_passes import batch_size_for
from clforget.utils.call_syntax import parse_calls
from clforget.utils.device import pick_device
from clforget.utils.peak_memory import MemoryMeter

DEVICE = pick_device("auto")
ON_GPU = DEVICE.type == "cuda"
FISHER_EXAMPLES = 200
#: Whether each job prints the operations that took most of its time.
profiling = False


@dataclass
class Timing:
    seconds: float = 0.0
    #: Beyond what was in use when the clock started.
    peak_bytes: int = 0
    #: Accuracy or perplexity, or the sum of a Fisher.
    outcome: float = math.nan


#: By the job that was timed.
Timings = dict[str, Timing]


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def profiled() -> Iterator[None]:
    if not profiling:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    times = Counter({event.key.removeprefix("aten::"): event.self_cpu_time_total for event in profile.key_averages()})
    print(*(f"{name} {spent / times.total():.0%}" for name, spent in times.most_common(8)), sep=", ")


@contextmanager
def timed() -> Iterator[Timing]:
    with MemoryMeter(DEVICE) as meter, profiled():
        timing, started = Timing(), now()
        yield timing
        timing.seconds = now() - started
    timing.peak_bytes = meter.growth


def learner_for(workload: Workload, text: str, seed: int) -> Learner:
    known = Registry().strategies
    return Learner(workload.model, [known[name](**options) for name, options in parse_calls(text)], seed, DEVICE)


def scored(learner: Learner, task: Task) -> float:
    (value,) = score(task, task.test, predict(learner, task, task.test, probe=False)).values()
    assert value is not None
    return value


def our_lora(workload: Workload, seed: int, **settings: Any) -> Timings:
    learner, (task,) = learner_for(workload, f"lora(lr={LR})", seed), workload.parts(1, **settings)
    with timed() as training:
        learner.learn(task)
    with timed() as scoring:
        training.outcome = scoring.outcome = scored(learner, task)
    return {"training": training, "scoring": scoring}


def padded(rows: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    def column(values: Sequence[Any], filler: int) -> Tensor:
        return pad_sequence([torch.tensor(value) for value in values], True, filler)

    ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
    return {
        "input_ids": column(ids, 1),
        "attention_mask": column([[1] * len(own) for own in ids], 0),
        "labels": column(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels),
    }


def trainer_lora(workload: Workload, seed: int, **options: Any) -> Timings:
    transformers.set_seed(seed)
    model, task, writes = workload.stock(), workload.task, workload.task.predicts_tokens
    # Our head includes BERT's pooler, so it trains here too.
    pooler = ["pooler"] if model.config.model_type == "bert" else None
    adapter = LoraConfig(task_type="CAUSAL_LM" if writes else "SEQ_CLS", modules_to_save=pooler, fan_in_fan_out=writes)
    train, test = workload.rows(task.train), workload.rows(task.test)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=task.settings.batch_size,
            # Ours on a GPU. On a CPU, that many would only be padded further.
            per_device_eval_batch_size=batch_size_for(task) if ON_GPU else task.settings.batch_size,
            num_train_epochs=1,
            learning_rate=LR,
            warmup_steps=WARMUP,
            bf16=ON_GPU,
            dataloader_pin_memory=ON_GPU,
            prediction_loss_only=writes,
            seed=seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = transformers.Trainer(get_peft_model(model, adapter), arguments, padded, train)
        trainer.remove_callback(transformers.PrinterCallback)
        with timed() as training:
            trainer.train()
        trainer.args.train_sampling_strategy = "random"
        with timed() as scoring:
            answers = trainer.predict(test)
    if writes:
        training.outcome = scoring.outcome = math.exp(answers.metrics["test_loss"])
    else:
        training.outcome = scoring.outcome = float((answers.predictions.argmax(1) == answers.label_ids).mean())
    return {"training": training} | ({} if options else {"scoring": scoring})


def _two_tasks(workload: Workload) -> list[Task]:
    """As Avalanche trains: one rate for all weights, which stays the same, and no clipping."""
    return workload.parts(2, head_lr=workload.task.settings.lr, schedule="constant", warmup=0, clip=None)


def our_sequence(workload: Workload, seed: int, *, strategy: str) -> Timings:
    learner, tasks = learner_for(workload, strategy, seed), _two_tasks(workload)
    with timed() as whole:
        for task in tasks:
            learner.learn(task)
    whole.outcome = scored(learner, tasks[-1])
    return {"two tasks": whole}


def stepper(workload: Workload, strategy: str, steps: int) -> Callable[[Workload, int], Timings]:
    """A contender whose turn is one more step of a second task, at the default settings."""
    learner, (first, second) = learner_for(workload, strategy, 0), workload.parts(2)
    first.settings, second.settings = replace(first.settings, updates=1), replace(second.settings, updates=steps + 3)
    learner.learn(first)
    learner.add_task(second)
    learner.before_task()
    loop = iter(Loop(learner, second.train))
    for _ in range(3):  # the first make the optimiser's state, and a graph
        next(loop)

    def step(*_: Any) -> Timings:
        with profiled():
            started = now()
            next(loop)
            return {"a step": Timing(now() - started)}

    return step


class _Logits(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
            return self.stock(input_ids=x[:, 0], attention_mask=x[:, 1]).logits.float()


def avalanche_sequence(workload: Workload, seed: int, *, strategy: str, **options: Any) -> Timings:
    with warnings.catch_warnings(action="ignore"):
        from avalanche import training
        from avalanche.training.plugins import EvaluationPlugin

        from clforget.scenario.avalanche.imports import AvalancheDataset, TaskLabels, scenario_of

    def collate(rows: Sequence[Any]) -> list[Tensor]:
        batch = padded([row[0] for row in rows])
        x = torch.stack([batch["input_ids"], batch["attention_mask"]], 1)
        return [x, batch["labels"], torch.zeros_like(batch["labels"])]

    def dataset(task: Task) -> Any:
        from avalanche.benchmarks.utils import DataAttribute

        pairs = [(row, row["labels"]) for row in workload.rows(task.train)]
        attributes = [DataAttribute([label for _, label in pairs], "targets"), TaskLabels([0] * len(pairs))]
        return AvalancheDataset([pairs], data_attributes=attributes, collate_fn=collate)

    transformers.set_seed(seed)
    model, settings = _Logits(workload.stock()), workload.task.settings
    benchmark = scenario_of({"train": list(map(dataset, workload.parts(2)))})
    with warnings.catch_warnings(action="ignore"):
        learner = getattr(training, strategy)(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=0, fused=True),
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=settings.batch_size,
            device=DEVICE,
            evaluator=EvaluationPlugin(loggers=[]),
            **options,
        )
        with timed() as whole:
            for experience in benchmark.train_stream:
                learner.train(experience)
    test, right = workload.rows(workload.task.test), 0
    with torch.no_grad():
        for start in range(0, len(test), settings.batch_size):
            x, labels, _ = collate([(row,) for row in test[start : start + settings.batch_size]])
            right += int((model.eval()(x.to(DEVICE)).argmax(1).cpu() == labels).sum())
    whole.outcome = right / len(test)
    return {"two tasks": whole}


def fisher(workload: Workload, seed: int, *, by_loop: bool) -> Timings:
    """The empirical Fisher of all weights, which draws nothing and so must come out the same."""
    learner, (task,) = learner_for(workload, "naive", seed), workload.parts(1)
    learner.add_task(task)
    run, examples = learner.run, task.train[:FISHER_EXAMPLES]
    with timed() as timing:
        if by_loop:
            weights = list(run.trainable().values())
            totals = [torch.zeros_like(weight) for weight in weights]
            for example in examples:
                loss = run.forward(learner.network.collate([example], pack=False)).loss
                for total, gradient in zip(totals, torch.autograd.grad(loss, weights), strict=True):
                    total.addcmul_(gradient, gradient, value=1 / len(examples))
        else:
            found = run.mean_gradient_power(examples, lambda out: task.kind.log_likelihood(out.logits, out.targets))
            totals = list(found.values())
    timing.outcome = sum(float(total.sum()) for total in totals)
    return {"Fisher": timing}


def five_tasks(workload: Workload, seed: int, *, strategy: str, **settings: Any) -> Timings:
    """From copying the model to the last score, with every task scored after each, and captures included."""
    tasks = workload.parts(5, epochs=5, **settings)
    with timed() as timing:
        learner = learner_for(workload, strategy, seed)
        for task in tasks:
            learner.learn(task)
            timing.outcome = sum(scored(learner, learnt) for learnt in learner.run.tasks) / len(learner.run.tasks)
    return {"five tasks": timing}
