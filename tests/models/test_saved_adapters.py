"""A PEFT adapter loads to PEFT's own outputs, as `model` and as `--tuned`."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import clforget
from clforget import UserError
from clforget.models.text.tokenized import Encoded, TokenSequence
from clforget.runner.model_loading import load_source

IDS = torch.arange(5, 15)[None]
TEXTS = [text for text, _ in tiny.text_rows(4, "ab")]
ADAPTERS = {
    "dora": lambda: peft.LoraConfig(use_dora=True),
    "rslora": lambda: peft.LoraConfig(use_rslora=True, target_modules="all-linear", task_type="CAUSAL_LM"),
    "pissa": lambda: peft.LoraConfig(init_lora_weights="pissa", r=2),
    "ia3": peft.IA3Config,
    "vera": lambda: peft.VeraConfig(r=4),
    "loha": lambda: peft.LoHaConfig(target_modules=["v_proj"]),
    "layer norms": peft.LNTuningConfig,
    "on the head": lambda: peft.LoraConfig(target_modules=["lm_head"]),
    "on the embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]),
    "whole embeddings": lambda: peft.LoraConfig(modules_to_save=["embed_tokens", "norm"]),
    "trainable tokens": lambda: peft.LoraConfig(trainable_token_indices=[6, 7]),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied weights


def tune(model, config, folder="adapter"):
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, config).eval()
    for weight in tuned.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def load(folder="adapter", modality="text"):
    return load_source({"id": folder, "revision": None, "dtype": "float32", "modality": modality})


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def perplexity(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([[tokenizer.eos_token_id, *ids]]) for ids in tokenizer(TEXTS).input_ids]
    total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return math.exp(total / sum(ids.numel() - 1 for ids in rows))


def prose(name="prose", **splits):
    files = {
        split: tiny.write_csv(Path(f"{split}.csv").resolve(), zip(texts), ["text"]) for split, texts in splits.items()
    }
    return {"name": name, "kind": "language-modeling", "data": files}


def audited(base):
    found = clforget.audit({"model": base, "probes": [prose(test=TEXTS)]}, tuned="adapter")
    return found.findings[0].tuned


def name_base(name):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name}))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.save_generative_model(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return tiny.save_generative_model(tmp_path_factory.mktemp("untied"), "llama")


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_pefts_outputs_also_once_saved_whole(tied, kind):
    expected = tune(causal(tied), ADAPTERS[kind]())(IDS).logits
    model = load()
    assert model.name == "adapter"
    assert_same(model.backbone(IDS).logits, expected)
    model.backbone.save_pretrained("whole")
    assert_same(causal("whole")(IDS).logits, expected)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_audit_of_an_adapter_on_a_tied_matrix(tied, target):
    tuned = tune(causal(tied), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", target]))
    assert audited(tied) == pytest.approx(perplexity(tuned, tied), rel=1e-4)


@pytest.mark.parametrize("held", ["whole", "tokens", "by default"])
def test_audit_of_an_adapter_with_added_tokens(untied, held):
    model, tokenizer = causal(untied), transformers.AutoTokenizer.from_pretrained(untied)
    tokenizer.add_tokens(["w0", "w4"])
    model.resize_token_embeddings(len(tokenizer))
    settings = {"whole": {"modules_to_save": ["embed_tokens", "lm_head"]}, "by default": {}}
    settings["tokens"] = {"trainable_token_indices": tokenizer.convert_tokens_to_ids(["w0", "w4"])}
    tuned = tune(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings[held]))
    tokenizer.save_pretrained("adapter")
    assert audited(untied) == pytest.approx(perplexity(tuned, "adapter"), rel=1e-4)


def test_added_tokens_without_their_embeddings_are_refused(untied):
    model = causal(untied)
    model.resize_token_embeddings(model.config.vocab_size + 2)
    tune(model, peft.LoraConfig(target_modules=["embed_tokens"])).save_pretrained(
        "adapter", save_embedding_layers=False
    )
    with pytest.raises(UserError, match="came without their embeddings"):
        load()


@pytest.mark.parametrize("family", ["bert", "distilbert", "llama", "t5", "vit"])
@pytest.mark.parametrize("task_type", [None, "SEQ_CLS"])
def test_a_classifiers_adapter_brings_its_head(tmp_path, family, task_type):
    tiny.load(tmp_path / "base", family)
    images, ids = family == "vit", torch.tensor([[5, 6, 7, 3]])
    auto_class = getattr(transformers, f"AutoModelFor{'Image' if images else 'Sequence'}Classification")
    heads = ["pre_classifier", "classifier", "score", "classification_head"]
    config = peft.LoraConfig(task_type=task_type, target_modules="all-linear", modules_to_save=heads)
    tuned = tune(auto_class.from_pretrained(tmp_path / "base", num_labels=3), config).get_base_model()
    model = load(modality="image" if images else "text")
    if images:
        inputs = {"pixel_values": torch.randn(1, 3, 28, 28)}
        batch = inputs
    else:
        inputs = {"input_ids": ids}
        sequence = (
            TokenSequence(np.array([0, 5, 6, 7]), source=ids[0].numpy())
            if family == "t5"
            else TokenSequence(ids[0].numpy())
        )
        batch = model.collate([Encoded((sequence,))], pack=False, few_shapes=False)
    assert_same(
        model.pretrained_head.eval()(model.run_backbone(model.backbone, batch).representation), tuned(**inputs).logits
    )


def test_an_adapter_whose_head_was_not_all_saved_is_refused(tmp_path):
    folder = tiny.save_text_model(tmp_path / "base", "deberta-v2")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tune(classifier, peft.LoraConfig(task_type="SEQ_CLS"))  # PEFT leaves out the pooler, which was random
    with pytest.raises(UserError, match=r"came without .*pooler\.dense"):
        load()


@pytest.mark.parametrize("change", ["one less", "one more"])
def test_an_adapters_own_weights_are_all_accounted_for(tied, change):
    tune(causal(tied), peft.LoraConfig())
    weights = {name: weight.clone() for name, weight in load_file("adapter/adapter_model.safetensors").items()}
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"
    if change == "one less":
        del weights[name]
    else:
        weights[name.replace("layers.1", "layers.7")] = weights[name].clone()
    save_file(weights, "adapter/adapter_model.safetensors")
    with pytest.raises(UserError, match=r"layers\.\d\.self_attn\.v_proj\.lora_B"):
        load()


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lambda: peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[6]),
    ],
)
def test_an_adapter_that_does_not_merge_is_refused_for_that(tied, config):
    tune(causal(tied), config())
    with pytest.raises(UserError, match="cannot be merged into the weights"):
        load()


def test_an_adapter_goes_on_the_base_that_it_names_or_on_a_copy(tied, untied):
    expected = perplexity(tune(causal(untied), peft.LoraConfig()), untied)
    assert audited(tied) == pytest.approx(expected, rel=1e-4)
    name_base(f"/on/another/machine/{Path(untied).name}")
    assert audited(untied) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UserError, match="could not be found. Set base_model_name_or_path"):
        audited(tied)


def test_a_whole_model_in_the_adapters_folder_is_its_base(tied, untied):
    tune(causal(untied), peft.LoraConfig())
    name_base(tied)
    shutil.copytree(untied, "adapter", dirs_exist_ok=True)
    assert_same(load().backbone(IDS).logits, causal("adapter")(IDS).logits)


def test_a_run_from_an_adapter_starts_there_resumes_and_exports(tied):
    tuned = tune(causal(tied), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "lm_head"]))
    scenario = {"model": "adapter", "tasks": [prose(train=["w1 w2", "w3"], test=TEXTS)]}
    (run,) = clforget.run(scenario, strategies="lora(lr=0.1)", out="out").runs
    assert run.scores["prose"][0] == pytest.approx(perplexity(tuned, tied), rel=1e-4)
    scenario["tasks"].append(prose("later", train=["w1 w2", "w3"], test=TEXTS))
    (longer,) = clforget.run(scenario, strategies="lora(lr=0.1)", out="out").runs
    assert longer.checkpoints[0] == run.checkpoints[0]
    exported = clforget.export("out", to="exported")
    assert longer.scores["prose"][-1] == pytest.approx(perplexity(causal(exported), exported), rel=1e-4)


def test_an_adapter_that_diverged_loads_as_it_is(tied):
    tuned = tune(causal(tied), peft.LoraConfig())
    next(weight for weight in tuned.parameters() if weight.requires_grad).data.fill_(math.nan)
    tuned.save_pretrained("adapter")
    # Not by its logits: on some CPUs, torch's attention turns a query of NaN into zeros.
    assert load().backbone.model.layers[0].self_attn.q_proj.weight.isnan().all()


def test_our_own_exported_adapter_is_a_model(scenario, tmp_path):
    base = shutil.copytree(scenario["model"], tmp_path / "models" / "base")
    first = scenario | {"model": str(base), "tasks": scenario["tasks"][:1], "probes": [], "diagnostics": []}
    results = clforget.run(first, strategies="lora", out="out")
    clforget.export(results, to="models/adapter", adapter=True)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(clforget.export(results, to="whole"))
    model = load("models/adapter")
    assert model.pretrained_head.labels == ["a", "b"]
    assert_same(model.pretrained_head(model.backbone(IDS)[0][:, 0]), stock(IDS).logits)


@pytest.mark.parametrize(
    ("family", "auto_class", "targets"),
    [
        ("t5", "AutoModelForSeq2SeqLM", ["q", "lm_head"]),
        ("masked bert", "AutoModelForMaskedLM", ["query", "decoder"]),
        ("clip", "AutoModel", ["v_proj"]),
    ],
)
def test_adapters_on_other_kinds_of_model(tmp_path, family, auto_class, targets):
    tiny.load(tmp_path / "base", family)
    base = getattr(transformers, auto_class).from_pretrained(tmp_path / "base")
    tuned = tune(base, peft.LoraConfig(target_modules=targets))
    further = {"t5": {"decoder_input_ids": IDS}, "clip": {"pixel_values": torch.randn(1, 3, 28, 28)}}.get(family, {})
    model = load(modality="image" if family == "clip" else "text")
    assert_same(model.backbone(input_ids=IDS, **further)[0], tuned(input_ids=IDS, **further)[0])


def test_an_adapter_without_weights_is_refused(tied):
    tune(causal(tied), peft.LoraConfig())
    Path("adapter/adapter_model.safetensors").unlink()
    with pytest.raises(UserError, match=r"no adapter_model\.safetensors"):
        load()
