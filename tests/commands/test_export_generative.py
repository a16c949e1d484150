"""The card of a generative model prompts, ranks and decodes as scoring did."""

import json
import math
from pathlib import Path

import chats
import exports
import pytest
import tiny
import torch
import transformers
from chat_templates import byte_tokenizer, config_for, unmarked
from exports import TRAIN, from_card, predictions, text_model, text_task
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import clforget
from clforget.runner.merged_backbone import TOLERANCE

scored_logits = exports.scored_logits

LORA = "lora(lr=0.05, targets='all')"


def run(model, task, strategy=LORA, **train):
    return clforget.run({"model": model, "train": TRAIN | train, "tasks": [task]}, strategies=strategy)


@pytest.mark.parametrize(
    ("family", "adapter", "max_length", "generate"),
    [
        ("gpt2", True, 24, {"no_repeat_ngram": 1}),
        ("gpt2", False, None, {"stop": "o"}),
        ("llama", True, None, {"beams": 2}),
        ("t5", False, 24, {"no_repeat_ngram": 2}),
    ],
)
def test_the_card_writes_the_replies_that_were_scored(family, adapter, max_length, generate):
    keys = {"prompt": "{{`Say`}} no: {text} ({other}) ", "system": "Be {brief}. ```"}
    task, rows = text_task(
        "reply", ["no", "no x"], kind="text-generation", generate=generate | {"max_new_tokens": 5}, **keys
    )
    results = run(text_model(family), task, max_length=max_length, epochs=3)
    names = from_card(clforget.export(results, to="model", adapter=adapter))
    assert any(scored := predictions(results, "reply")[:4])
    assert [names["answer"]({"text": text, "other": other}) for text, other in rows[:4]] == scored


def test_a_chat_model_is_called_through_its_template_and_its_replies_are_not_cut_short():
    results = run(text_model("llama"), text_task("reply", ["no"], kind="text-generation")[0], max_length=None)
    folder = clforget.export(results, to="model")
    card, names = (folder / "README.md").read_text(), from_card(folder)
    assert "apply_chat_template" in card and "<turn>" not in card
    messages = [{"role": role, "content": "yes"} for role in ("system", "user", "assistant", "user")]
    inputs = names["tokenizer"].apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert torch.equal(names["prepare"](messages)["input_ids"], inputs["input_ids"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.generate(**inputs, suppress_tokens=[2, 3]).shape[1] == model.config.max_position_embeddings


@pytest.mark.parametrize(("family", "max_length"), [("gpt2", 16), ("llama", None), ("t5", 16)])
def test_the_card_ranks_choices_as_they_were_scored(family, max_length, scored_logits):
    choices = ["yes", "no x", "a photo"]
    task, rows = text_task("pick", choices, kind="multiple-choice")
    results = run(text_model(family), task, max_length=max_length)
    scored, names = scored_logits["pick"], from_card(clforget.export(results, to="model"))
    found = torch.stack([names["logits"](text, sorted(choices)) for text, _ in rows])
    torch.testing.assert_close(found.sort().values, scored.sort().values, atol=1e-3, rtol=1e-4)
    assert [names["answer"](text, choices) for text, _ in rows] == predictions(results, "pick")


@pytest.mark.parametrize(
    "keys", [{"kind": "text-generation", "generate": {"max_new_tokens": 2}}, {"kind": "multiple-choice"}]
)
def test_a_tokenizer_that_begins_and_ends_every_text_gives_the_answers_that_were_scored(keys):
    base, (task, rows) = text_model("gpt2"), text_task("t", ["w1", "w2"], **keys)
    pieces = ["<unk>", "<s>", "<pad>", "</s>", "▁", *(space + word for word in tiny.WORDS for space in ("", "▁"))]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 3)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(base)
    results = run(base, task, max_length=None)
    answer = from_card(clforget.export(results, to="model"))["answer"]
    choices = [["w1", "w2"]] * ("generate" not in keys)
    assert [answer(text, *choices) for text, _ in rows] == predictions(results, "t")


@pytest.mark.parametrize("name", ["no system", "parts", "opened thought"])
def test_the_card_gives_a_template_conversations_in_the_form_that_it_takes(name):
    tokenizer = byte_tokenizer(unmarked(name))
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config_for(tokenizer)).save_pretrained("base")
    tokenizer.save_pretrained("base")
    roles = ("system", "user", "assistant", "user", "assistant")
    rows = [
        [{"role": role, "content": f"{word} {n}"} for n, role in enumerate(roles)] for word in ("oak", "elm", "ash")
    ]
    for split, part in (("train", rows[:1]), ("test", rows[1:])):
        Path(f"{split}.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in part))
    data = {"train": "train.jsonl", "test": "test.jsonl"}
    task = {"name": "t", "kind": "text-generation", "data": data, "generate": {"max_new_tokens": 4}}
    results = run("base", task, max_length=None)
    answer = from_card(clforget.export(results, to="model"))["answer"]
    assert any(scored := predictions(results, "t")) and [answer(row[:-1]) for row in rows[1:]] == scored


@pytest.mark.parametrize("name", ["no system", "parts", "opened thought"])
def test_the_card_lists_tools_and_documents_where_the_template_has_no_format_for_them(name):
    tokenizer = byte_tokenizer(unmarked(name))
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config_for(tokenizer)).save_pretrained("base")
    tokenizer.save_pretrained("base")
    given = {"tools": [{"type": "function", "function": {"name": "fällen"}}], "documents": [{"text": "bark"}]}
    rows = [
        [*system, {"role": "user", "content": word}, {"role": "assistant", "content": "yes"}]
        for word, system in (("oak", []), ("elm", []), ("ash", [{"role": "system", "content": "Be brief."}]))
    ]
    for split, part in (("train", rows[:1]), ("test", rows[1:])):
        Path(f"{split}.jsonl").write_text("".join(json.dumps({"messages": row, **given}) + "\n" for row in part))
    data = {"train": "train.jsonl", "test": "test.jsonl"}
    task = {"name": "t", "kind": "text-generation", "data": data, "generate": {"max_new_tokens": 6}}
    results = run("base", task, max_length=None)
    card = from_card(clforget.export(results, to="model"))
    assert "bark" in card["write"](rows[1][:-1], **given)
    assert any(scored := predictions(results, "t"))
    assert [card["answer"](row[:-1], **given) for row in rows[1:]] == scored


def save_gemma3(folder):
    size, tower = tiny.save_tokenizer(folder), {**tiny.SIZES, "intermediate_size": 32}
    text = tower | {"vocab_size": size, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
    marks = {"mm_tokens_per_image": 4, "image_token_index": 1, "boi_token_index": 2, "eoi_token_index": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=tower | {"image_size": 28, "patch_size": 14}, **marks
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_model_with_a_vision_tower_has_the_perplexity_that_was_scored(adapter):
    task, rows = text_task("prose", "a", kind="language-modeling")
    results = run(save_gemma3(Path("base").resolve()), task, max_length=None)
    names = from_card(clforget.export(results, to="model", adapter=adapter))
    ids = [names["tokenizer"]("</s>" + text, return_tensors="pt").input_ids for text, _ in rows]
    total = sum(names["model"](input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in ids)
    perplexity = math.exp(total / sum(row.numel() - 1 for row in ids))
    assert perplexity == pytest.approx(results.runs[0].scores["prose"][-1], rel=1e-4)


def test_a_masked_model_fills_in_a_mask_as_the_stock_pipeline_does():
    results = run(text_model("masked"), text_task("prose", "a", kind="language-modeling")[0])
    folder = clforget.export(results, to="model")
    assert json.loads((folder / "clforget.json").read_text())["auto_class"] == "AutoModelForMaskedLM"
    best = transformers.pipeline("fill-mask", str(folder))("w1 [UNK] w2")[0]["token_str"]
    assert from_card(folder)["answer"]("w1 [UNK] w2") == best


def test_rounding_in_bf16_is_not_taken_for_a_fault_of_the_export(monkeypatch):
    scenario = chats.scenario(probes=[])
    scenario["model"] = {"id": scenario["model"], "dtype": "bfloat16"}
    results = clforget.run(scenario, strategies=["lora(targets='all')"], quiet=True)
    monkeypatch.setitem(TOLERANCE, "bf16", TOLERANCE["fp32"])  # a real model rounds far more than a tiny one
    assert (clforget.export(results, to="tuned") / "model.safetensors").exists()
