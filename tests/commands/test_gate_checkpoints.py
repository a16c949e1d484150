"""An audit scores the model that was trained, in whatever form it was saved."""

import json
import math
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import clforget
from clforget import UserError
from clforget.integrations.external_models.unmerged_checkpoint import merged_checkpoint

TEXTS = ["a photo of x y z", "yes no user", "assistant yes"]


def prose(base, texts=TEXTS):
    rows = tiny.write_csv(Path("prose.csv").resolve(), [[text] for text in texts], ["text"])
    return {"model": base, "probes": [{"name": "prose", "kind": "language-modeling", "data": {"test": rows}}]}


def audit(scenario, tuned):
    return clforget.audit(scenario, tuned=tuned, max_drop=0.02, diagnostics=False, out="out")


@torch.no_grad()
def perplexity(model, base):
    losses = []
    for ids in transformers.AutoTokenizer.from_pretrained(base)(TEXTS).input_ids:
        logits = model(input_ids=torch.tensor([[3, *ids]])).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(ids), reduction="none").tolist()
    return math.exp(sum(losses) / len(losses))


@torch.no_grad()
def spoilt(model):
    for weight in model.parameters():
        weight += weight.requires_grad * 0.3 * torch.randn_like(weight)
    return model.eval()


def drop(folder, part):
    weights = load_file(f"{folder}/model.safetensors")
    save_file({name: weight for name, weight in weights.items() if part not in name}, f"{folder}/model.safetensors")


@pytest.mark.parametrize(
    ("family", "strategy"), [("llama", "lora(rank=2, alpha=5)"), ("gpt2", "vefa"), ("mixtral", "vera(rank=2)")]
)
def test_a_checkpoint_under_adapt_gets_the_adapted_models_score(family, strategy):
    base = tiny.save_generative_model(Path("base"), family)
    model = spoilt(clforget.adapt(transformers.AutoModelForCausalLM.from_pretrained(base), strategy))
    model.save_pretrained("checkpoint")
    (finding,) = audit(prose(base), "checkpoint").findings
    assert finding.tuned == pytest.approx(perplexity(model, base), rel=1e-4) != finding.base
    drop("checkpoint", "norm.weight" if family != "gpt2" else "ln_f.weight")
    with pytest.raises(UserError, match=r"does not fit the adapter .*(norm|ln_f)\.weight"):
        audit(prose(base), "checkpoint")


def test_a_classifier_under_adapt_keeps_its_head_and_its_renamed_layers():
    auto_class, pixels = transformers.AutoModelForImageClassification, torch.randn(2, 3, 28, 28)
    model = spoilt(
        clforget.adapt(auto_class.from_pretrained(tiny.save_image_model("base", "vit", labels="ab")), "lora")
    )
    model.save_pretrained("checkpoint")
    with merged_checkpoint("checkpoint") as merged:
        torch.testing.assert_close(auto_class.from_pretrained(merged)(pixels).logits, model(pixels).logits)


@pytest.mark.parametrize("architectures", [None, ["BertModel"], ["BertForMaskedLM"]])
def test_the_bases_masked_head_does_not_cover_up_the_tuned_models(architectures):
    base, tuned = tiny.save_masked_model("base"), tiny.save_masked_model("tuned")
    model, scenario = transformers.AutoModelForMaskedLM.from_pretrained(base), prose(base, ["w1 w2 w3", "w4 w5"])
    model.cls.predictions.bias.data[0] = 9.0
    model.save_pretrained(tuned)
    (expected,) = audit(scenario, tuned).findings
    config = Path(tuned, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": architectures}))
    assert audit(scenario, tuned).findings == [expected] and expected.breached
    drop(tuned, "transform.dense.bias")
    with pytest.raises(UserError, match=r"came without cls\.predictions\.transform\.dense\.bias"):
        audit(scenario, tuned)
    drop(tuned, "cls.")
    assert audit(scenario, tuned).passed


def test_finer_tokens_do_not_hide_a_drop():
    base, tuned = (
        tiny.save_generative_model(Path(name), "llama", initializer_range=1e-6) for name in ("base", "tuned")
    )
    core = json.loads(Tokenizer.from_file("tuned/tokenizer.json").to_str())
    core["model"]["merges"] = []
    Tokenizer.from_str(json.dumps(core)).save("tuned/tokenizer.json")
    found = audit(prose(base), tuned)
    own, counted_alike = found.findings
    # Both models guess, and the tuned one has to guess each letter.
    tokens = sum(map(len, transformers.AutoTokenizer.from_pretrained(base)(TEXTS).input_ids))
    assert own.tuned == pytest.approx(own.base, rel=1e-4)
    assert counted_alike.tuned == pytest.approx(own.base ** (len("".join(TEXTS)) / tokens), rel=1e-3)
    assert not found.passed


def test_the_callback_scores_a_lora_on_tied_embeddings_as_peft_does():
    base = tiny.save_generative_model(Path("base"), "llama", tie_word_embeddings=True)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["embed_tokens"])
    model = spoilt(peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings))
    arguments, state = transformers.TrainingArguments("work", report_to="none"), transformers.TrainerState()
    callback = clforget.ProbeCallback(prose(base))
    callback.on_train_begin(arguments, state, None, model=model)
    callback.on_train_end(arguments, state, None, model=model)
    assert state.log_history[0]["score/prose"] == pytest.approx(perplexity(model, base), rel=1e-4)
