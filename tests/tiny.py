"""Tiny models and data, built on the spot."""

import csv
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from clforget.calls import parse_calls
from clforget.models.image import ImageModel
from clforget.models.text import TextModel
from clforget.registry import Registry
from clforget.tasks import KINDS
from clforget.tasks.settings import TrainSettings
from clforget.tasks.task import Task
from clforget.training.learner import Learner

WORDS = [f"w{number}" for number in range(40)]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}
CPU = torch.device("cpu")


def save_text_model(folder, family="bert", *, labels=None, **settings):
    """Without `labels`, the checkpoint has no head, like most on the hub."""
    vocabulary = {token: index for index, token in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family == "bert")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    width = {"hidden_dim": 32} if family == "distilbert" else {"intermediate_size": 32}
    # Large weights, so that a leak between texts or a wrong position shows in the outputs.
    settings = {"vocab_size": len(vocabulary), "pad_token_id": 1, "initializer_range": 0.2, **width, **settings}
    settings |= {"max_position_embeddings": 64, **(RELATIVE if family.startswith("deberta") else {})}
    return _save(folder, family, settings | SIZES, labels, transformers.AutoModelForSequenceClassification)


def save_image_model(folder, family="dinov2", *, labels=None):
    transformers.ViTImageProcessor(size={"height": 28, "width": 28}).save_pretrained(folder)
    settings = {"image_size": 28, "patch_size": 14, "initializer_range": 0.2, **SIZES}
    if family == "vit":
        settings["intermediate_size"] = 32
    if family == "resnet":
        settings = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    return _save(folder, family, settings, labels, transformers.AutoModelForImageClassification)


def _save(folder, family, settings, labels, classifier):
    if labels:
        settings["id2label"] = dict(enumerate(labels))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    (classifier if labels else transformers.AutoModel).from_config(config).save_pretrained(folder)
    return str(folder)


def load(folder, family="bert", **settings):
    if family in ("vit", "dinov2", "resnet"):
        return ImageModel.load(save_image_model(folder, family, **settings))
    return TextModel.load(save_text_model(folder, family, **settings))


def text_rows(count, labels, seed=0):
    """Each label has four words of its own, so a tiny model can learn it. Lengths vary."""
    generator = random.Random(seed)
    rows = []
    for row in range(count):
        label = row % len(labels)
        own = WORDS[4 * (label % 10) :][:4]
        words = generator.choices(own, k=generator.randint(3, 9)) + generator.choices(WORDS, k=2)
        rows.append((" ".join(words), labels[label]))
    return rows


def write_csv(path, rows, header=("text", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def task_for(model, name="a", *, count=12, labels=("x", "y", "z"), head=None, seed=0, **settings):
    """A task without the scenario layer. Numbers as `labels` make it a regression."""
    texts, targets = zip(*text_rows(count, labels, seed), strict=True)
    regression = isinstance(labels[0], float)
    if isinstance(model, TextModel):
        kind, inputs = "text-regression" if regression else "text-classification", model.encode(texts, 32)
    else:
        kind, inputs = (
            "image-classification",
            torch.randn(count, 3, 28, 28, generator=torch.Generator().manual_seed(seed)),
        )
    train = TrainSettings(**{"epochs": 1, "batch_size": 4, "lr": 1e-2, **settings})
    task = Task(name, KINDS[kind], head or name, () if regression else tuple(labels), train)
    task.train = task.test = task.examples(inputs, targets, [f"{name}:{row}" for row in range(count)])
    return task


def learner_for(model, text="naive", *extra, seed=0, device=CPU):
    """Without `Recipe`, which needs pydantic: the tests of the loop also run where only torch is installed."""
    known = Registry().strategies
    return Learner(model, [*(known[name](**options) for name, options in parse_calls(text)), *extra], seed, device)


def weights_of(learner):
    return {name: weight.clone() for name, weight in learner.network.state_dict().items()}
