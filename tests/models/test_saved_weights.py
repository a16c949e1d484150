"""Every weight of a whole checkpoint is loaded, or named in an error."""

import copy
import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import clforget
from clforget import UserError
from clforget.evaluation import inference
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.hf.classifier import fingerprint_of
from clforget.models.hf.encoder import load_encoder
from clforget.models.loading.hub_files import recorded

IDS = torch.arange(5, 15)[None]


def rewrite(folder, change):
    file = Path(folder, "model.safetensors")
    save_file(change({name: weight.clone() for name, weight in load_file(file).items()}), file, {"format": "pt"})
    return folder


def configure(folder, **settings):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def without(part):
    return lambda weights: {name: weight for name, weight in weights.items() if part not in name}


@pytest.fixture
def llama(tmp_path):
    return tiny.save_generative_model(tmp_path / "llama", "llama")


@pytest.mark.parametrize("family", ["bert", "masked roberta", "llama", "t5", "clip", "vit"])
def test_no_model_asks_the_hub_for_kernels(tmp_path, family):
    backbone = tiny.load(tmp_path, family).backbone
    assert not any(getattr(part, "use_kernels", False) for part in backbone.train().modules())


def test_kernels_that_a_configuration_names_are_not_fetched(llama):
    expected = CausalModel.load(llama).backbone(IDS).logits
    configure(llama, attn_implementation="kernels-community/flash-attn")
    assert torch.equal(CausalModel.load(llama).backbone(IDS).logits, expected)


def test_a_constructor_fetches_no_kernel(tmp_path, monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.models.rwkv import modeling_rwkv

    folder, fetched = tiny.save_generative_model(tmp_path, "rwkv", attention_hidden_size=16), []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **options: fetched.append(name))
    for condition in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(modeling_rwkv, condition, lambda: True)
    CausalModel.load(folder)
    assert not fetched
    transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert fetched


def test_settings_in_a_pickle_and_an_old_attention_mask_are_passed_over(tmp_path):
    folder = tiny.save_text_model(tmp_path / "deberta", "deberta", labels="xy")
    weights = load_file(f"{folder}/model.safetensors")
    torch.save(weights | {"config": {"hidden_size": 16}}, f"{folder}/pytorch_model.bin")
    Path(folder, "model.safetensors").unlink()
    task = {"data": {"test": tiny.write_csv(tmp_path / "rows.csv", tiny.text_rows(4, "xy"))}}
    assert clforget.audit({"model": folder, "tasks": [task]}, tuned=folder, max_drop=0, diagnostics=False).passed
    folder = tiny.save_generative_model(tmp_path / "gptj", "gptj", rotary_dim=4)
    expected = CausalModel.load(folder).fingerprint
    rewrite(folder, lambda weights: weights | {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    assert CausalModel.load(folder).fingerprint == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [("", "_orig_mod."), ("", "module."), ("", "module._orig_mod."), ("mlp.", "mlp._checkpoint_wrapped_module.")],
)
def test_weights_under_a_wrappers_names_are_loaded_and_saved_under_their_own(llama, old, new):
    expected, names = CausalModel.load(llama), load_file(f"{llama}/model.safetensors").keys()
    rewrite(llama, lambda weights: {name.replace(old, new, 1): weight for name, weight in weights.items()})
    found = CausalModel.load(llama)
    assert (found.fingerprint, found.name) == (expected.fingerprint, llama)
    found.backbone.save_pretrained("again")
    assert load_file("again/model.safetensors").keys() == names


def test_a_compiled_classifier_in_a_pickle_keeps_its_head(tmp_path):
    folder = tiny.save_text_model(tmp_path, labels="xyz")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    torch.save({f"_orig_mod.{name}": weight for name, weight in stock.state_dict().items()}, "pytorch_model.bin")
    Path("model.safetensors").unlink()
    model = load_encoder(folder)
    torch.testing.assert_close(model.pretrained_head(model.backbone(IDS)[0][:, 0]), stock(IDS).logits)


@pytest.mark.parametrize(
    ("adapt", "named"),
    [
        (lambda model: peft.get_peft_model(model, peft.LoraConfig()).get_base_model(), "q_proj.base_layer.weight"),
        (lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"])).model, "lm_head.lora_A"),
        (lambda model: clforget.adapt(model, "lora"), "q_proj.lora_A"),
        (lambda model: clforget.adapt(model, "vefa"), "down_proj.layer.weight"),
    ],
)
def test_an_unmerged_adapter_that_the_configuration_does_not_name_is_refused(tmp_path, adapt, named):
    base = tiny.save_generative_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    tuned = tiny.save_generative_model(tmp_path / "tuned", "llama", tie_word_embeddings=True)
    state = adapt(transformers.AutoModelForCausalLM.from_pretrained(base)).state_dict()
    rewrite(tuned, lambda _: {name: weight.clone() for name, weight in state.items()})
    rows = tiny.write_csv(tmp_path / "rows.csv", tiny.text_rows(4, "ab"))
    probe = {"name": "prose", "kind": "language-modeling", "input": "text", "data": {"test": rows}}
    with pytest.raises(UserError, match=f"not merged: .*{named}"):
        clforget.audit({"model": base, "probes": [probe]}, tuned=tuned)


@pytest.mark.parametrize(
    ("family", "part"),
    [
        ("bert", "layer.1.output.dense.bias"),
        ("llama", "model.norm"),
        ("t5", "decoder.final_layer_norm"),
        ("clip", "text_model.final_layer_norm.bias"),
        ("resnet", "embedder.convolution"),
    ],
)
def test_a_missing_weight_is_refused_by_name(tmp_path, family, part):
    model = tiny.load(tmp_path, family)
    with pytest.raises(UserError, match=f"came without .*{part}"):
        tiny.reload(model, rewrite(str(tmp_path), without(part)))


def test_run_refuses_weights_under_unknown_names(scenario, tmp_path):
    folder = rewrite(tiny.save_text_model(tmp_path / "model"), lambda w: {f"student.{n}": v for n, v in w.items()})
    with pytest.raises(UserError, match=r"came without .* others in their place: student\."):
        clforget.run(scenario | {"model": folder})


@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp.up_proj.bias", "model.layers.2.x.weight", "lm_head.bias", "prompt"]
)
def test_a_weight_with_no_place_is_refused_by_name(llama, name):
    with pytest.raises(UserError, match=f"no place: {name}"):
        CausalModel.load(rewrite(llama, lambda weights: weights | {name: torch.ones(3)}))


def test_a_weight_of_another_shape_is_refused_by_name(llama):
    with pytest.raises(UserError, match=r"other shapes .*down_proj"):
        CausalModel.load(configure(llama, intermediate_size=24))


@pytest.mark.parametrize("name", ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"])
def test_another_tasks_head_and_old_buffers_are_passed_over(llama, name):
    expected = CausalModel.load(llama).fingerprint
    assert CausalModel.load(rewrite(llama, lambda weights: weights | {name: torch.ones(3)})).fingerprint == expected


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("task", ["PreTraining", "TokenClassification", "QuestionAnswering", "MultipleChoice"])
def test_an_encoder_of_another_task_gives_its_backbone_and_no_classifier(tmp_path, family, task):
    config = transformers.AutoConfig.from_pretrained(tiny.save_text_model(tmp_path, family))
    stock = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    stock.save_pretrained(tmp_path)
    model = load_encoder(str(tmp_path))
    assert model.pretrained_head is None
    assert torch.equal(model.backbone.base_model(IDS)[0], stock.base_model(IDS)[0])


def test_a_classifier_without_its_head_is_refused(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    folder = tiny.save_generative_model(tmp_path, "llama", auto_class=classifier)
    with pytest.raises(UserError, match=r"came without .*score\.weight"):
        CausalModel.load(rewrite(folder, without("score")))


def test_a_damaged_file_is_refused(llama):
    Path(llama, "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="could not be loaded"):
        CausalModel.load(llama)


FLAGS = {"output_attentions": True, "output_hidden_states": True, "return_dict": False, "use_cache": False}


@pytest.mark.parametrize(
    ("family", "more"),
    [("bert", {"chunk_size_feed_forward": 2}), ("llama", {}), ("mixtral", {"output_router_logits": True}), ("t5", {})],
)
def test_flags_left_on_change_no_output(tmp_path, family, more):
    if family == "mixtral":
        plain = CausalModel.load(tiny.save_generative_model(tmp_path, family))
    else:
        plain = tiny.load(tmp_path, family)
    flagged = tiny.reload(plain, configure(str(tmp_path), **FLAGS, **more))

    def trained(model):
        learner = tiny.learner_for(model, "lora")
        task = tiny.task_for(model, count=4, kind=None if family == "bert" else "multiple-choice")
        learner.learn(task)
        return inference.logits(learner, task, task.test)

    assert torch.equal(trained(flagged), trained(plain))
    copy.deepcopy(flagged.backbone).save_pretrained("again")


def test_the_fingerprint_is_of_the_configuration_as_it_was_saved(llama):
    stock = transformers.AutoModelForCausalLM.from_pretrained(configure(llama, output_hidden_states=True))
    assert CausalModel.load(llama).fingerprint == fingerprint_of(stock)


@pytest.mark.parametrize("architectures", [["LlamaForCausalLM"], None])
def test_audit_does_not_lend_its_head_to_a_language_model_that_lost_one(llama, tmp_path, architectures):
    tuned = rewrite(tiny.save_generative_model(tmp_path / "tuned", "llama"), without("lm_head"))
    configure(tuned, architectures=architectures)
    rows = tiny.write_csv(tmp_path / "rows.csv", tiny.text_rows(4, "ab"))
    probe = {"name": "prose", "kind": "language-modeling", "input": "text", "data": {"test": rows}}
    with pytest.raises(UserError, match=r"came without lm_head\.weight"):
        clforget.audit({"model": llama, "probes": [probe]}, tuned=tuned)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_token_without_an_embedding_is_refused_where_a_text_has_it(tmp_path, family):
    model = tiny.load(tmp_path, family)
    model.tokenizer.add_tokens(["<new>"])
    assert tiny.encode(model, ["w1"], 8)
    with pytest.raises(UserError, match="gives '<new>', for which"):
        tiny.encode(model, ["w1 <new>"], 8)


def test_a_runs_own_copy_of_the_generation_config_is_read(llama, tmp_path):
    transformers.GenerationConfig(eos_token_id=[3, 9]).save_pretrained(tmp_path / "copy" / "GenerationConfig")
    with recorded(llama, tmp_path / "copy"):
        assert 9 in CausalModel.load(llama).backbone.generation_config.eos_token_id
    assert 9 not in CausalModel.load(llama).backbone.generation_config.eos_token_id
