"""Trainers on tiny models, and our own loop on the very same batches, to hold `protect` against."""

from dataclasses import replace
from types import SimpleNamespace

import accelerate
import numpy as np
import tiny
import torch
import transformers
from datasets import Dataset

import clforget
from clforget import Strategy, Task, hookimpl
from clforget.integrations.protection.kinds import LIVE_KINDS
from clforget.tasks.config import TrainSettings
from clforget.utils.sharding import gathered

# Before each training, Accelerate walks every object of the process, which takes longer than the training.
accelerate.utils.memory.gc = SimpleNamespace(collect=lambda: None)

LABELS = ("x", "y", "z")
ROWS, BATCH, RATE = 8, 4, 0.05
AUTO = {
    "bert": transformers.AutoModelForSequenceClassification,
    "llama": transformers.AutoModelForCausalLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}


class Watcher(Strategy):
    """Joined last, it notes each update's whole gradient in `SEEN`, and reads no batch."""

    name = "watcher"
    shardable = True

    @hookimpl
    def before_update(self, step):
        weights = {
            name: weight
            for name, weight in step.run._network.named_parameters()
            if weight.requires_grad and weight.grad is not None
        }
        SEEN.append({name: gathered(weight.grad).detach().clone() for name, weight in weights.items()})


SEEN = []


def seen():
    found = list(SEEN)
    SEEN.clear()
    return found


def save_model(folder, family="bert", **settings):
    if family == "bert":
        return tiny.save_text_model(folder, labels=LABELS, **{**tiny.NO_DROPOUT, **settings})
    return tiny.save_generative_model(folder, family, **settings)


def load(folder, **options):
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    return AUTO[family].from_pretrained(folder, **options), transformers.AutoTokenizer.from_pretrained(folder)


def rows_for(model, tokenizer, seed=0, count=ROWS, labels=LABELS):
    rows = []
    for text, label in tiny.text_rows(count, labels, seed):
        if not model.can_generate():
            rows.append({**tokenizer(text), "label": [*model.config.id2label.values()].index(label)})
            continue
        prompt, answer = tokenizer(text[:12]).input_ids, tokenizer(f" {label} {text[-len(text) // 5 :]}").input_ids
        if model.config.is_encoder_decoder:
            rows.append({"input_ids": prompt, "labels": answer})
        else:
            rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def arguments(own_class=transformers.TrainingArguments, **changes):
    """The rows go in their order, so that our own loop can be given the same batches."""
    usual = {
        "output_dir": "work",
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    return own_class(**usual | changes)


def trainer_for(model, tokenizer, rows, **changes):
    if not model.can_generate():
        averages = changes.pop("averages", True)
        trainer = transformers.Trainer(model, arguments(**changes), train_dataset=rows, processing_class=tokenizer)
        trainer.model_accepts_loss_kwargs = not averages  # left alone, it sums the micro-batches of a BERT
        return trainer
    if model.config.is_encoder_decoder:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        own = arguments(transformers.Seq2SeqTrainingArguments, **changes)
        return transformers.Seq2SeqTrainer(model, own, collator, rows, processing_class=tokenizer)
    import trl

    peft_config = changes.pop("peft_config", None)
    own = arguments(trl.SFTConfig, **{"activation_checkpointing": False, **changes})
    rows = Dataset.from_list(rows)
    return trl.SFTTrainer(model, own, train_dataset=rows, processing_class=tokenizer, peft_config=peft_config)


def watched(trainer, strategy, state="state", **options):
    return clforget.protect(trainer, f"{strategy}+watcher", state, plugins=[Watcher], **options)


def in_two_scripts(folder, strategy, **changes):
    """Each update's gradient, over two tasks with the model saved and loaded in between."""
    for month in (0, 1):
        model, tokenizer = load(folder)
        trainer = watched(trainer_for(model, tokenizer, rows_for(model, tokenizer, month), **changes), strategy)
        trainer.train()
        trainer.save_model(folder := f"month-{month}")
        trainer.accelerator.wait_for_everyone()
    return seen()


class InOrder(Strategy):
    """Our loop shuffles, and this undoes that."""

    name = "in_order"

    @hookimpl
    def task_examples(self):
        self.done = 0

    @hookimpl
    def batch_examples(self, run, examples):
        self.done += len(examples)
        return run.tasks[-1].train[self.done - len(examples) : self.done]


def own_task(model, name, rows, settings):
    """The same rows as a task of our own loop, made without the code that `protect` reads batches with."""
    from clforget.models.text.tokenized import Encoded, TokenSequence, tokens

    if "label" in rows[0]:
        task = Task(name, LIVE_KINDS["text-classification"], "shared", LABELS, settings, has_task_id=False)
        inputs = [Encoded((TokenSequence(tokens(row["input_ids"])),)) for row in rows]
        targets = [LABELS[row["label"]] for row in rows]
    else:
        task, targets = Task(name, LIVE_KINDS["text-generation"], "tokens", (), settings), [None] * len(rows)
        answers = [[token for token in row["labels"] if token >= 0] for row in rows]
        ends = [None if model.kind == "encoder-decoder" else -len(answer) for answer in answers]
        pairs = zip(rows, ends, answers, strict=True)
        inputs = [Encoded((model.answered(tokens(row["input_ids"][:end]), answer),)) for row, end, answer in pairs]
    task.train = task.examples(inputs, targets, list(map(str, np.arange(len(rows)))))
    return task


def in_our_loop(folder, strategy, **changes):
    theirs, tokenizer = load(folder)
    from clforget.runner.model_loading import load_source

    model = load_source({"id": folder, "revision": None, "dtype": "float32", "modality": "text"})
    model.is_confidential = True
    learner = tiny.Learner(model, [InOrder(), *tiny.strategies_for(strategy), Watcher()], 42, tiny.CPU)
    settings = TrainSettings(
        epochs=1, batch_size=BATCH, optimizer="sgd", lr=RATE, head_lr=RATE, schedule="constant", warmup=0, packing=False
    )
    for month in (0, 1):
        rows = rows_for(theirs, tokenizer, month)
        learner.learn(own_task(model, f"task-{month + 1}", rows, replace(settings, **changes)))
    return seen()


def assert_same_gradients(found, expected, share=2e-3):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        names = [name for name in other if other[name].any()]
        assert names
        tiny.assert_near(*(torch.cat([own[name].flatten() for name in names]) for own in (one, other)), share)
