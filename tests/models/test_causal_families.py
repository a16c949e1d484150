"""Causal models of every build, from training to the export and its audit."""

import math

import peft
import pytest
import tiny
import torch
import transformers

import clforget
from clforget import UserError
from clforget.evaluation import inference
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.layers.target_modules import find_targets

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
EXPERTS = LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2}
VISION = SIZES | {"intermediate_size": 16, "image_size": 28, "patch_size": 14}
FAMILIES = {
    "gpt2": {},  # fused, transposed and tied
    "gpt_neox": {"intermediate_size": 32},  # fused head by head
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 8},
    "bloom": {},
    "falcon": {},  # with a linear layer of its own
    "llama": LLAMA | {"tie_word_embeddings": True},
    "mistral": LLAMA | {"sliding_window": 3},
    "phi3": LLAMA,  # with fused attention and a fused gate
    "gemma2": LLAMA | {"sliding_window": 3},  # with capped logits
    "mixtral": EXPERTS | {"output_router_logits": True},
    "mamba": {"state_size": 4},
    "gemma3": LLAMA,
    "llama4": EXPERTS | {"intermediate_size_mlp": 32},
    "bert": {"intermediate_size": 32, "is_decoder": True},
}
#: The vision towers of the multimodal ones.
TOWERS = {
    "gemma3": {"vision_config": VISION, "mm_tokens_per_image": 4},
    "llama4": {
        "vision_config": VISION
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
    },
}
STRATEGIES = ["lora(lr=0.05)", "vefa(lr=0.2)", "nullspace(rank=2, lr=0.05)"]
REFUSED = dict.fromkeys([("mixtral", "nullspace"), ("llama4", "nullspace")], "would leave out this mixture's experts")
TEXTS = ["w1 w2 w3", "yes no", "a photo of x y z"]


def save_model(folder, family, **settings):
    tokens = {"vocab_size": tiny.save_tokenizer(folder), "bos_token_id": 3, "eos_token_id": 3, "pad_token_id": 0}
    settings = SIZES | tokens | FAMILIES.get(family, {}) | settings
    auto_class = transformers.AutoModelForCausalLM
    if family in TOWERS:
        settings, auto_class = {"text_config": settings, **TOWERS[family]}, transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    auto_class.from_config(transformers.AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def perplexity(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    losses = []
    for ids in transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids:
        logits = model(input_ids=torch.tensor([[3, *ids]])).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(ids), reduction="none").tolist()
    return math.exp(sum(losses) / len(losses))


def prose(folder):
    texts = {"train": [f"{text} w{number}" for text in TEXTS for number in range(2)], "test": TEXTS}
    files = {split: tiny.write_csv(folder / f"{split}.csv", zip(rows), ["text"]) for split, rows in texts.items()}
    return {"name": "prose", "kind": "language-modeling", "data": files}


@pytest.mark.parametrize("family", FAMILIES)
def test_train_export_load_and_audit_agree(tmp_path, family):
    base = save_model(tmp_path / "base", family)
    scenario = {"model": base, "train": {"epochs": 1, "batch_size": 3}, "tasks": [prose(tmp_path)], "diagnostics": []}
    refused = {text: cause for text in STRATEGIES if (cause := REFUSED.get((family, text.partition("(")[0])))}
    for strategy, cause in refused.items():
        with pytest.raises(UserError, match=cause):
            clforget.run(scenario, strategies=strategy, out="refused")
        assert not list(tmp_path.glob("refused/**/*.safetensors"))
    results = clforget.run(scenario, strategies=[text for text in STRATEGIES if text not in refused], out="out")
    before = perplexity(base)
    for number, run in enumerate(results.runs):
        first, last = run.scores["prose"]
        assert first == pytest.approx(before, rel=1e-4)
        assert last != pytest.approx(first, rel=1e-3)
        exported = clforget.export(results, strategy=run.strategy, to=f"export{number}")
        assert perplexity(exported) == pytest.approx(last, rel=1e-4)
        (finding,) = clforget.audit(scenario, tuned=exported, diagnostics=False, out=f"audit{number}").findings
        assert (finding.base, finding.tuned) == pytest.approx((first, last), rel=1e-4)


SHARED_EXPERTS = LLAMA | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        ("mamba", {}, "all"),
        ("gemma3", {}, "all"),
        ("gpt2", {"add_cross_attention": True}, "all"),
        ("llama4", {}, ["q_proj", "down_proj"]),
        ("glm4_moe", SHARED_EXPERTS | {"first_k_dense_replace": 0}, ["q_proj", "down_proj"]),
    ],
)
@pytest.mark.parametrize("strategy", ["lora", "vefa", "lorfa", "adapter", "nullspace"])
def test_no_adapter_is_idle(tmp_path, family, settings, targets, strategy):
    model = CausalModel.load(save_model(tmp_path, family, **settings))
    learner = tiny.learner_for(model, f"{strategy}(targets={targets!r})")
    weights = learner.run.trainable()
    assert all(weight.ndim < 3 for weight in weights.values())
    reached = set()
    for name, weight in weights.items():
        weight.register_hook(lambda gradient, name=name: reached.add(name) if gradient.any() else None)
    learner.learn(tiny.task_for(model, kind="language-modeling", count=12, labels=("x",)))
    assert weights and reached == set(weights)


def test_a_wrappers_other_towers_are_known(tmp_path):
    model = CausalModel.load(save_model(tmp_path, "gemma3"))
    assert set(model.towers) == {"model.vision_tower", "model.multi_modal_projector"}


@pytest.mark.parametrize(("family", "target"), [("mamba", "dt_proj"), ("mixtral", "gate_up_proj")])
def test_a_target_that_is_never_called_is_refused(tmp_path, family, target):
    model = CausalModel.load(save_model(tmp_path, family))
    with pytest.raises(UserError, match=f"does not call {target} as a layer"):
        find_targets(model.backbone, [target], model.head_paths)


@pytest.mark.parametrize("family", ["gemma3", "llama4", "mixtral"])
def test_an_adapter_on_a_wrapper_or_on_experts_gives_pefts_outputs(tmp_path, family):
    auto_class = transformers.AutoModelForImageTextToText if family in TOWERS else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(save_model(tmp_path / "base", family))
    experts = {"target_parameters": ["experts.down_proj"]} if family == "mixtral" else {}
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, **experts)
    tuned, ids = peft.get_peft_model(model, config).eval(), torch.arange(5, 15)[None]
    tuned.save_pretrained("adapter")
    found = CausalModel.load("adapter").backbone(input_ids=ids).logits
    torch.testing.assert_close(found, tuned(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


def _without(*names):
    return lambda folder: transformers.AutoTokenizer.from_pretrained(folder, **dict.fromkeys(names))


TOKENIZERS = {
    "no padding or end": _without("pad_token", "eos_token"),
    "pads on the left": lambda folder: transformers.AutoTokenizer.from_pretrained(folder, padding_side="left"),
    "gives token types": lambda folder: transformers.AutoTokenizer.from_pretrained(
        folder, model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    ),
    "slow": lambda folder: transformers.ByT5Tokenizer(extra_ids=0),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_any_tokenizer_gives_the_stock_models_likelihoods(tmp_path, kind):
    folder = save_model(tmp_path, "llama", pad_token_id=None, eos_token_id=None, bos_token_id=None)
    tokenizer, stock = TOKENIZERS[kind](folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = CausalModel.load(folder, tokenizer=tokenizer)
    task = tiny.task_for(model, kind="multiple-choice", count=3, labels=("x", "yes no"), max_length=64)
    found = inference.logits(tiny.learner_for(model), task, task.test)
    for example, row in zip(task.test, found, strict=True):
        expected = torch.zeros(2)
        for sequence in example.input.sequences:
            logits = stock(input_ids=torch.tensor(sequence.ids[None]).long()).logits[0].log_softmax(-1)
            expected.index_add_(0, torch.tensor(sequence.choices), logits[sequence.reads, sequence.targets])
        torch.testing.assert_close(row, expected, atol=1e-4, rtol=1e-4)
