"""Architectures that no table lists, against the classifiers that transformers builds for them."""

from itertools import product
from pathlib import Path

import exports
import numpy as np
import pytest
import tiny
import torch
import transformers
from exports import TRAIN, from_card, text_task
from PIL import Image

import clforget
from clforget import UserError
from clforget.evaluation import inference
from clforget.models.hf.encoder import TextModel
from clforget.models.hf.vision import ImageModel

scored_logits = exports.scored_logits

LABELS = ("x", "y", "z")
SPECIAL = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
TEXT = {
    "modernbert": ("modernbert", {"classifier_pooling": "mean", **SPECIAL}),
    "modernbert-cls": ("modernbert", {"classifier_pooling": "cls", **SPECIAL}),
    "electra": ("electra", {"embedding_size": 8}),
    "layoutlm": ("layoutlm", {}),
    "albert": ("albert", {"embedding_size": 8}),
}
IMAGES = {
    "swin": {
        "image_size": 28,
        "patch_size": 7,
        "embed_dim": 8,
        "depths": [1, 1],
        "num_heads": [1, 2],
        "window_size": 2,
    },
    "convnext": {
        "image_size": 28,
        "num_stages": 2,
        "hidden_sizes": [8, 16],
        "depths": [1, 1],
        "layer_scale_init_value": 1.0,
    },
    "timm_wrapper": {"architecture": "test_resnet", "pretrained_cfg": {"input_size": [3, 28, 28]}},
}


def saved(name, labels=None):
    folder = Path("base").resolve()
    if name in TEXT:
        return tiny.save_text_model(folder, TEXT[name][0], labels=labels, **TEXT[name][1])
    if name != "timm_wrapper":  # whose processor goes by its configuration
        transformers.ViTImageProcessor(size={"height": 28, "width": 28}).save_pretrained(folder)
    labels = labels or (LABELS if name == "timm_wrapper" else None)
    settings = {"initializer_range": 0.2, **IMAGES[name]}
    return tiny._save(folder, name, settings, labels, transformers.AutoModelForImageClassification)


@pytest.mark.parametrize("name", [*TEXT, *IMAGES])
def test_a_trained_classifier_gives_its_own_logits(name):
    folder = saved(name, LABELS)
    model = (TextModel if name in TEXT else ImageModel).load(folder)
    task = tiny.task_for(model, head="shared")
    if name in TEXT:
        plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        inputs = model.tokenizer([text for text, _ in tiny.text_rows(12, LABELS)], padding=True, return_tensors="pt")
    else:
        plain = transformers.AutoModelForImageClassification.from_pretrained(folder)
        inputs = {"pixel_values": torch.stack([example.input for example in task.test])}
    found = inference.logits(tiny.learner_for(model), task, task.test)
    torch.testing.assert_close(found, plain(**inputs).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("strategy", ["lora(lr=0.05)", "vefa", "ewc"])
@pytest.mark.parametrize("name", ["modernbert", "electra", *IMAGES])
def test_it_trains_and_is_exported_to_the_same_outputs(name, strategy, scored_logits):
    if name in TEXT:
        (first, rows), (second, _) = text_task("first", ["a", "b", "c"]), text_task("second", ["d", "e"])
    else:
        generator, images = np.random.default_rng(0), []
        for label, split, number in product("ab", ("train", "test"), range(2)):
            Path(split, label).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(generator.integers(0, 255, (20, 20, 3), dtype="uint8"))
            image.save(f"{split}/{label}/{number}.png")
            images += [image] * (split == "test")
        first = {"name": "first", "kind": "image-classification", "data": {"train": "train", "test": "test"}}
        second = first | {"name": "second", "transform": "invert"}
    results = clforget.run({"model": saved(name), "train": TRAIN, "tasks": [first, second]}, strategies=strategy)
    for adapter in {False, strategy != "ewc"}:
        names = from_card(clforget.export(results, task="first", to=f"model{adapter}", adapter=adapter))
        if name in TEXT:
            inputs = names["tokenizer"]([row[0] for row in rows], padding=True, truncation=True, return_tensors="pt")
        else:
            inputs = names["processor"](images, return_tensors="pt")
        torch.testing.assert_close(names["model"](**inputs).logits, scored_logits["first"], atol=1e-4, rtol=1e-4)


def test_a_head_that_is_no_chain_of_layers_is_refused():
    settings = {"image_size": 28, "patch_size": 14, **tiny.SIZES, "id2label": dict(enumerate(LABELS))}
    two_heads = transformers.DeiTForImageClassificationWithTeacher(transformers.DeiTConfig(**settings))
    with pytest.raises(UserError, match="'deit' model cannot run image tasks: its logits do not come from one"):
        ImageModel(two_heads, [])
