"""A tiny model with random weights for each kind of task, and made-up tasks for it. Nothing is downloaded."""

import random
from functools import cache
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from clforget.data.queries import Query
from clforget.data.table import Table
from clforget.kinds import Generation, MultipleChoice, ZeroShot
from clforget.kinds.base import TaskKind
from clforget.models.base import Pretrained
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.clip import DualEncoder
from clforget.models.hf.encoder import TextModel
from clforget.models.torch_module import PlainModel
from clforget.tasks.config import Decoding, TrainSettings
from clforget.tasks.metrics.scores import Metric
from clforget.tasks.prompt import Prompt, Turn
from clforget.tasks.task import EMBEDDING_HEAD, SHARED_HEAD, Task
from clforget.utils.rng import RngStream

WORDS = [f"w{number}" for number in range(24)]
SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
IDS = {"vocab_size": len(SPECIAL) + len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
IMAGE = (3, 8, 8)
EXAMPLES = 8
SETTINGS = {"epochs": 1, "batch_size": 4, "lr": 1e-2, "head_lr": 1e-2, "warmup": 0}


def model_for(kind: TaskKind) -> Pretrained:
    """An encoder, a causal model, a convolutional network with BatchNorm, or CLIP."""
    return _model(kind.modality, kind.head_name("any", None) not in (None, EMBEDDING_HEAD))


def task_for(kind: TaskKind, number: int, heads: str, settings: dict[str, Any]) -> Task:
    """Each task has two labels that no earlier one had."""
    name, generator = f"task-{number}", random.Random(number)
    labels = tuple(WORDS[(2 * number + row) % len(WORDS)] for row in range(2))
    targets: list[Any] = [labels[row % 2] for row in range(EXAMPLES)]
    inputs: Any = [" ".join([*generator.choices(WORDS, k=generator.randint(2, 6)), label]) for label in targets]
    if kind.modality == "image":
        inputs = torch.randn(EXAMPLES, *IMAGE, generator=torch.Generator().manual_seed(number))
    if isinstance(kind, Generation):  # examples differ in the length of their answer, and in their number of choices
        inputs = [Prompt((Turn("user", text),)) for text in inputs]
        targets = [(f"{label} " * (1 + row % 2),) for row, label in enumerate(targets)]
    elif isinstance(kind, MultipleChoice):
        inputs = [Prompt((Turn("user", text),), (*labels, *["w23 w22"] * (row % 2))) for row, text in enumerate(inputs)]
    elif kind.labels_tokens:
        targets = [(*"O" * text.count(" "), f"B-{label}") for text, label in zip(inputs, targets, strict=True)]
    elif kind.head_name(name, None) == EMBEDDING_HEAD:  # every other query has a negative
        documents = [f"{label} {WORDS[row]}" for row, label in enumerate(targets)]
        inputs = [Query.of(q, documents[row], *documents[: row % 2], corpus=documents) for row, q in enumerate(inputs)]
        targets = [(document,) for document in documents]
    else:
        cells = [generator.random() for _ in targets] if "number" in kind.forms else targets
        targets = list(kind.read_targets(Table(name, {"label": cells}, range(EXAMPLES)), "label"))
    labels = tuple(dict.fromkeys(label for target in targets for label in kind.labels_in(target)))
    task = Task(
        name,
        kind,
        kind.head_name(name, SHARED_HEAD if heads == "shared" else name),
        labels,
        TrainSettings(**{**SETTINGS, **settings}),
        (Metric("any", lambda *_: 0.0, form=kind.forms[0]),),
        Decoding(max_new_tokens=2),
        class_prompts=labels if isinstance(kind, ZeroShot) else (),
        has_task_id=heads != "shared",
    )
    ids = [f"train:{row}" for row in range(EXAMPLES)]
    task.train = task.test = task.examples(kind.encode(model_for(kind), task, inputs, targets), targets, ids)
    return task


@cache
def _model(modality: str, pretrained_head: bool) -> Pretrained:
    wide = {**SIZES, "intermediate_size": 32}
    with RngStream("specimen").active():
        if modality == "text" and pretrained_head:
            causal = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **IDS, n_positions=64))
            return CausalModel(causal, _tokenizer("$A"), [])
        if modality == "text":
            encoder = transformers.BertForSequenceClassification(transformers.BertConfig(**wide, **IDS))
            return TextModel(encoder, _tokenizer("<s> $A </s>"), ["classifier.weight"])
        if pretrained_head:
            vision = {**wide, "image_size": IMAGE[-1], "patch_size": 4}
            config = transformers.CLIPConfig(text_config=wide | IDS, vision_config=vision, projection_dim=8)
            return DualEncoder(transformers.CLIPModel(config), _tokenizer("<s> $A </s>"))
        layers = [nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 16), nn.Dropout(0.1)]
        return PlainModel(nn.Sequential(*layers, nn.Linear(16, 2)), str(len(layers)), torch.zeros(IMAGE))


def _tokenizer(template: str) -> Any:
    vocabulary = {token: index for index, token in enumerate([*SPECIAL.values(), *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 2), ("</s>", 3)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL)
