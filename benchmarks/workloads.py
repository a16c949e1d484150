"""What the speed benchmark trains: real models on real rows, or a model's shape on rows of real lengths."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

import clforget
from clforget.kinds import KINDS
from clforget.models.base import Pretrained
from clforget.models.hf.encoder import TextModel
from clforget.models.text.tokenized import Encoded, TokenSequence, tokens
from clforget.tasks.config import TrainSettings
from clforget.tasks.metrics.scores import METRICS
from clforget.tasks.task import Example, Task

ENCODER, WRITER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
LR, WARMUP = 1e-3, 0.06
TASKS: dict[str, dict[str, Any]] = {
    "SST-2": {"data": {"hub": "nyu-mll/glue", "config": "sst2", "test": "validation"}, "input": "sentence"},
    "AG News": {"data": {"hub": "fancyzhx/ag_news"}},
    "E2E": {
        "kind": "text-generation",
        "data": {"hub": "tuetschek/e2e_nlg"},
        "input": "meaning_representation",
        "target": "human_reference",
        "metrics": ["perplexity"],
    },
}
#: The median and the spread of the logarithm of a training text's tokens, as RoBERTa counts them.
LENGTHS = {"SST-2": (11.5, 0.63), "AG News": (51.0, 0.28)}


@dataclass(frozen=True)
class Workload:
    name: str
    model: Pretrained
    #: Makes the same model as transformers has it.
    stock: Callable[[], Any]
    task: Task

    def rows(self, examples: list[Example]) -> list[dict[str, Any]]:
        """The same tokens, as `Trainer` takes them."""
        rows = []
        for example in examples:
            (sequence,) = example.input.sequences
            if self.task.predicts_tokens:
                ids = [*sequence.ids.tolist(), int(sequence.targets[-1])]
                labels: Any = [-100] * (len(ids) - len(sequence.targets)) + sequence.targets.tolist()
            else:
                ids, labels = sequence.ids.tolist(), self.task.labels.index(example.target)
            rows.append({"input_ids": ids, "labels": labels})
        return rows

    def parts(self, count: int, **settings: Any) -> list[Task]:
        """Its training rows dealt out to several tasks, with one head."""
        tasks = [
            replace(self.task, name=str(n), settings=replace(self.task.settings, **settings)) for n in range(count)
        ]
        for number, task in enumerate(tasks):
            task.train = [replace(example, task=task) for example in self.task.train[number::count]]
            task.test = [replace(example, task=task) for example in self.task.test]
        return tasks


def real(name: str, updates: int, batch_size: int, scored: int) -> Workload:
    from clforget.runner.model_loading import load_model
    from clforget.scenario.avalanche.from_benchmark import BenchmarkReader

    writes = "kind" in TASKS[name]
    entry = TASKS[name] | {"limit": {"train": updates * batch_size, "test": scored}}
    scenario = {"model": WRITER if writes else ENCODER, "train": _settings(batch_size), "tasks": [entry]}
    benchmark = clforget.benchmark(scenario | {"heads": "shared"})
    model, _ = load_model(benchmark, None, None)
    (task,) = BenchmarkReader(benchmark, model, {}, shared_head=True).task_sequence().tasks
    task.fixed_inputs = False  # or a second round would find the first one's representations

    def stock() -> Any:
        if writes:
            return transformers.AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.float32)
        classifier = transformers.AutoModelForSequenceClassification
        return classifier.from_pretrained(ENCODER, dtype=torch.float32, num_labels=len(task.labels))

    return Workload(name, model, stock, task)


def shaped(name: str, updates: int, batch_size: int, scored: int, **sizes: int) -> Workload:
    """roberta-base with random weights, unless `sizes` say otherwise. A label has its own words, and can be learnt."""
    sizes = {"vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1} | sizes
    original = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**sizes))
    model = TextModel(copy.deepcopy(original), None, ["classifier.dense.weight", "classifier.out_proj.weight"])
    settings = TrainSettings(**_settings(batch_size))
    task = Task(name, KINDS["text-classification"], "shared", ("0", "1"), settings, (METRICS["accuracy"],))
    generator, (median, spread) = np.random.default_rng(0), LENGTHS[name]
    for split, count in (("train", updates * batch_size), ("test", scored)):
        lengths = generator.lognormal(np.log(median), spread, count).round().clip(3, settings.max_length).astype(int)
        labels = generator.integers(2, size=count)
        texts = [
            [0, *(10 + 20 * y + generator.integers(30, size=n - 2)), 2] for y, n in zip(labels, lengths, strict=True)
        ]
        inputs = [Encoded((TokenSequence(tokens(text)),)) for text in texts]
        setattr(task, split, task.examples(inputs, list(map(str, labels)), list(map(str, range(count)))))
    return Workload(name, model, lambda: copy.deepcopy(original), task)


def _settings(batch_size: int) -> dict[str, Any]:
    return {"epochs": 1, "batch_size": batch_size, "max_length": 128, "head_lr": LR, "warmup": WARMUP}
