"""Tiny models and data, built on the spot."""

import csv
import random
from functools import cache

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import nn

from clforget import Strategy, hookimpl
from clforget.kinds import KINDS
from clforget.models.hf.architectures import DUAL_FAMILIES
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.clip import DualEncoder
from clforget.models.hf.encoder import load_encoder
from clforget.models.hf.seq2seq import Seq2SeqModel
from clforget.models.hf.vision import ImageModel
from clforget.models.text.base import TokenModel
from clforget.plugin_system.registry import Registry
from clforget.tasks.config import TrainSettings
from clforget.tasks.metrics.scores import METRICS
from clforget.tasks.prompt import Prompt, Turn
from clforget.tasks.task import Task
from clforget.training.learner import Learner
from clforget.utils.call_syntax import parse_calls

WORDS = [f"w{number}" for number in range(40)]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}
SEQ2SEQ_FAMILIES = ("t5", "mt5")
PACKED_CAUSAL_FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
CPU = torch.device("cpu")
CHAT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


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
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", mask_token="[UNK]", model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    width = {"hidden_dim": 32} if family == "distilbert" else {"intermediate_size": 32}
    # Large weights, so that a leak between texts or a wrong position shows in the outputs.
    settings = {"vocab_size": len(vocabulary), "pad_token_id": 1, "initializer_range": 0.2, **width, **settings}
    settings |= {} if family == "xlnet" else {"max_position_embeddings": 64}
    settings |= RELATIVE if family.startswith("deberta") else {}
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


def save_tokenizer(folder, *, chat=False, ends=False, pads=True):
    """Byte-level, as GPT-2's is: a space belongs to the word after it, and any text can be written."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<turn>", "</turn>", "</s>"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator(["\nAnswer: yes no user assistant a photo of x y z"], trainer)
    if ends:
        core.post_processor = processors.TemplateProcessing(
            single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 3)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<pad>" if pads else None
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def save_generative_model(folder, family="gpt2", *, auto_class=None, **settings):
    """Without dropout. Llama is a chat model, and GPT-2 has no padding token."""
    size = save_tokenizer(folder, chat=family == "llama", ends=family in SEQ2SEQ_FAMILIES, pads=family != "gpt2")
    if family in SEQ2SEQ_FAMILIES:
        own = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
        own["decoder_start_token_id"] = 0
    else:
        own = {**SIZES, "max_position_embeddings": 256, "initializer_range": 0.2, "bos_token_id": 3}
        own |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) if family == "gpt2" else {}
        own |= {"intermediate_size": 32, "num_key_value_heads": 2, "sliding_window": None} if family != "gpt2" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=size, eos_token_id=3, pad_token_id=0, **own | settings
    )
    (auto_class or hf_class(family)).from_config(config).save_pretrained(folder)
    return str(folder)


def hf_class(family):
    return transformers.AutoModelForSeq2SeqLM if family in SEQ2SEQ_FAMILIES else transformers.AutoModelForCausalLM


def save_masked_model(folder, family="bert"):
    config = transformers.AutoConfig.from_pretrained(save_text_model(folder, family, **NO_DROPOUT))
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return str(folder)


def save_dual_encoder(folder, family="clip"):
    size = save_tokenizer(folder, ends=True)
    transformers.ViTImageProcessor(size={"height": 28, "width": 28}).save_pretrained(folder)
    tower = {**SIZES, "intermediate_size": 32}
    text = {"vocab_size": size, "max_position_embeddings": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=tower | text, vision_config=tower | {"image_size": 28, "patch_size": 14}, projection_dim=8
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def load(folder, family="bert", **settings):
    if family in DUAL_FAMILIES:
        return DualEncoder.load(save_dual_encoder(folder, family))
    if family in SEQ2SEQ_FAMILIES:
        return Seq2SeqModel.load(save_generative_model(folder, family, **settings))
    if family in (*PACKED_CAUSAL_FAMILIES, "opt"):
        return CausalModel.load(save_generative_model(folder, family, **settings))
    if family.startswith("masked "):
        return load_encoder(save_masked_model(folder, family.removeprefix("masked ")))
    if family in ("vit", "dinov2", "resnet"):
        return ImageModel.load(save_image_model(folder, family, **settings))
    return load_encoder(save_text_model(folder, family, **settings))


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


def encode(model, texts, max_length):
    task = Task("any", KINDS["text-classification"], None, settings=TrainSettings(max_length=max_length))
    return model.encode(task, texts)


def encoded(model, task, inputs, targets):
    return task.kind.encode(model, task, inputs, targets)


def task_for(model, name="a", *, count=12, labels=("x", "y", "z"), head=None, seed=0, kind=None, **settings):
    """A task without the scenario layer. Numbers as `labels` make it a regression."""
    inputs, targets = zip(*text_rows(count, labels, seed), strict=True)
    if isinstance(model, TokenModel):
        kind = KINDS[kind or ("text-regression" if isinstance(labels[0], float) else "text-classification")]
    else:
        kind = KINDS[kind or "image-classification"]
        inputs = torch.randn(count, 3, 28, 28, generator=torch.Generator().manual_seed(seed))
    if kind.name in ("text-generation", "multiple-choice"):
        writes = kind.name == "text-generation"
        inputs = [Prompt((Turn("user", text),), () if writes else tuple(labels)) for text in inputs]
        targets = [(target,) for target in targets] if writes else targets
    train = TrainSettings(**{"epochs": 1, "batch_size": 4, "lr": 1e-2, "max_length": 32, **settings})
    head = kind.head_name(name, head or name)
    task = Task(
        name, kind, head, tuple(labels) if kind.labels_in(targets[0]) else (), train, (METRICS[kind.default_metric],)
    )
    task.is_reference = name == "general"
    if kind.name == "zero-shot-classification":
        task.class_prompts = tuple(f"a photo of {label}" for label in labels)
    ids = [f"{name}:{row}" for row in range(count)]
    task.train = task.test = task.examples(encoded(model, task, inputs, targets), targets, ids)
    return task


@cache
def _strategies():
    return Registry().strategies


def strategies_for(text):
    """Without `StrategySpec`, which needs pydantic: the tests of the loop also run where only torch is installed."""
    return [_strategies()[name](**options) for name, options in parse_calls(text)]


def learner_for(model, text="naive", *extra, seed=0, device=CPU, references=()):
    return Learner(model, [*strategies_for(text), *extra], seed, device, references)


def weights_of(learner):
    return {name: weight.clone() for name, weight in learner.network.state_dict().items()}


def joined(tensors):
    """Those of a dict, as one vector."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors.values()])


def blobs(tasks=3, task_labels=False, **options):
    """Six classes, each far out on an axis of its own."""
    from avalanche.benchmarks import nc_benchmark

    generator, splits = torch.Generator().manual_seed(0), []
    for count in (240, 60):
        classes = torch.arange(count) % 6
        points = 4 * torch.eye(6)[classes] + 0.3 * torch.randn(count, 6, generator=generator)
        splits.append(torch.utils.data.TensorDataset(points, classes))
        splits[-1].targets = classes.tolist()
    return nc_benchmark(*splits, tasks, task_labels=task_labels, seed=0, **options)


def mlp(outputs=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(inplace=True), nn.Linear(16, outputs))


def reload(model, folder):
    return (load_encoder if model.kind == "text-encoder" else type(model).load)(folder)


DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
    ),
]


def first_gradients(model, task, text="naive", *, device="cpu", tasks_before=()):
    """The loss terms and the gradients of a task's first update."""
    learner = learner_for(model, text, watcher := _FirstGradients(), device=torch.device(device))
    for earlier in tasks_before:
        learner.learn(earlier)
    watcher.found = None
    return learner.learn(task).losses[0], watcher.found


class _FirstGradients(Strategy):
    name, found = "first_gradients", None

    @hookimpl(trylast=True)
    def before_update(self, step):
        if self.found is None:
            self.found = joined({name: w.grad for name, w in step.run.trainable().items() if w.grad is not None}).cpu()


def assert_near(found, expected, share):
    assert expected.norm() > 0
    assert (found - expected).norm() <= share * expected.norm()
