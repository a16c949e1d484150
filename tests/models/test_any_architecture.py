"""Architectures that no table lists, against the classifiers that transformers builds for them."""

from dataclasses import replace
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
from tokenizers.processors import TemplateProcessing

import clforget
from clforget import UserError
from clforget.evaluation import inference
from clforget.models.hf.encoder import load_encoder
from clforget.models.hf.seq2seq import Seq2SeqModel
from clforget.models.hf.vision import ImageModel
from clforget.models.text.base import TokenModel
from clforget.models.text.seq2seq_prompting import Seq2SeqPrompting
from clforget.tasks.config import Decoding

scored_logits = exports.scored_logits

LABELS = ("x", "y", "z")
SPECIAL = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
TEXT = {
    "modernbert": ("modernbert", {"classifier_pooling": "mean", **SPECIAL}),
    "modernbert-cls": ("modernbert", {"classifier_pooling": "cls", **SPECIAL}),
    "electra": ("electra", {"embedding_size": 8}),
    "layoutlm": ("layoutlm", {}),
    "albert": ("albert", {"embedding_size": 8}),
    # These run through their own forward: it sets global attention, reads the last token, or takes no mask.
    "longformer": ("longformer", {"attention_window": 4}),
    "xlnet": ("xlnet", {"d_head": 8, "d_inner": 32}),
    "fnet": ("fnet", {}),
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
    model = (load_encoder if name in TEXT else ImageModel.load)(folder)
    task = tiny.task_for(model, head="shared")
    if name in TEXT:
        plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        inputs = [model.tokenizer(text, return_tensors="pt") for text, _ in tiny.text_rows(12, LABELS)]
    else:
        plain = transformers.AutoModelForImageClassification.from_pretrained(folder)
        inputs = [{"pixel_values": example.input[None]} for example in task.test]
    found = inference.logits(tiny.learner_for(model), task, task.test)
    torch.testing.assert_close(found, torch.cat([plain(**own).logits for own in inputs]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("strategy", ["lora(lr=0.05)", "vefa", "ewc"])
@pytest.mark.parametrize("name", ["modernbert", "electra", "longformer", *IMAGES])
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
        assert list(names["model"].config.id2label.values()) == ["a", "b", "c"][: 2 + (name in TEXT)]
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


def encoder_decoder(family, labels=None):
    """Its answers begin with a special token, as BART's do."""
    size = tiny.save_tokenizer(folder := Path("base").resolve())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<turn> $A </s>", pair="<turn> $A </s> $B </s>", special_tokens=[("<turn>", 1), ("</s>", 3)]
    )
    tokenizer.save_pretrained(folder)
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    settings = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3, "decoder_start_token_id": 3}
    settings |= {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.AutoConfig.for_model(family, vocab_size=size, d_model=16, init_std=0.2, **settings)
    torch.manual_seed(0)
    auto_class = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModelForSeq2SeqLM
    auto_class.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["bart", "pegasus", "marian"])
def test_an_encoder_decoder_has_the_loss_and_the_outputs_that_transformers_gives_it(family):
    model = Seq2SeqModel.load(folder := encoder_decoder(family))
    plain, tokenizer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), model.tokenizer
    task, losses, texts = tiny.task_for(model, kind="text-generation", count=4, max_length=99), [], []
    task.decoding = Decoding(max_new_tokens=4)
    for text, answer in tiny.text_rows(4, LABELS):
        inputs = tokenizer(text, text_target=answer, return_tensors="pt")
        losses.append(plain(**inputs).loss * inputs.pop("labels").shape[1])
        written = plain.generate(**inputs, max_new_tokens=4, forced_bos_token_id=1, forced_eos_token_id=None)
        texts.append(tokenizer.decode(written[0], skip_special_tokens=True).strip())
    learner = tiny.learner_for(model)
    torch.testing.assert_close(-inference.log_likelihoods(learner, task, task.test), torch.stack(losses).detach())
    assert inference.texts(learner, task, task.test) == texts


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("kind", ["text-generation", "multiple-choice", "text-classification"])
def test_bart_trains_and_passes_the_check_of_its_export(kind, adapter):
    task = text_task("first", ["a", "b", "c"])[0] | {"kind": kind}
    results = clforget.run({"model": encoder_decoder("bart"), "train": TRAIN, "tasks": [task]}, strategies="lora")
    assert from_card(clforget.export(results, to="model", adapter=adapter))["model"].config.model_type == "bart"


def test_a_family_from_a_plugin_packs_and_one_that_would_change_the_outputs_does_not(monkeypatch, caplog):
    packed, collate = [], TokenModel.collate
    monkeypatch.setattr(
        TokenModel, "collate", lambda self, *a, **k: packed.append(self.packs) or collate(self, *a, **k)
    )
    scenario = {"model": saved("electra"), "train": {"epochs": 1}, "tasks": [text_task("first", ["a", "b"])[0]]}
    right = clforget.ModelFamily("electra", last_block=("encoder.layer", "attention.output", "output"))
    wrong = [replace(right, positions_follow_padding=True, last_block=("encoder.layer", "attention", "output"))]
    for number, (plugins, packs) in enumerate([([], False), ([right], True), (wrong, False)]):
        clforget.run(scenario, plugins=plugins, out=f"out{number}")
        assert packed[-1] == packs
    assert "packing would change the outputs" in caplog.text


def test_big_bird_says_in_its_configuration_which_attention_it_runs():
    backbone = load_encoder(tiny.save_text_model(Path("base"), "big_bird", block_size=2)).backbone
    assert backbone.config.attention_type == backbone.base_model.attention_type == "original_full"


@pytest.mark.parametrize(("family", "forced", "first"), [("bart", None, (1,)), ("bart", 2, (2,)), ("t5", None, ())])
def test_the_token_with_which_an_answer_begins(family, forced, first):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_decoder("bart"))
    config = transformers.AutoConfig.for_model(family, decoder_start_token_id=3)
    prompting = Seq2SeqPrompting(config, tokenizer, transformers.GenerationConfig(forced_bos_token_id=forced))
    assert prompting.output_format.first_ids == first
