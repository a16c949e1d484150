"""An adapter in someone else's loop."""

import copy
from contextlib import nullcontext

import pytest
import tiny
import torch
import transformers

import clforget
from clforget import UserError

IDS = torch.tensor([[0, 5, 6, 7, 2], [0, 9, 8, 4, 2]])
PIXELS = torch.randn(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))


def stock(family, folder):
    """A model as its user loads it, and inputs for it."""
    if family in ("gpt2", "llama", "t5"):
        path, inputs = tiny.save_generative_model(folder, family), {"input_ids": IDS, "labels": IDS}
        return tiny.hf_class(family).from_pretrained(path), inputs
    if family == "clip":
        model = transformers.AutoModel.from_pretrained(tiny.save_dual_encoder(folder))
        return model, {"input_ids": IDS.where(IDS != 2, 3), "pixel_values": PIXELS, "return_loss": True}
    if family in ("resnet", "vit"):
        path = tiny.save_image_model(folder, family, labels="ab")
        inputs = {"pixel_values": PIXELS, "labels": torch.tensor([0, 1])}
        return transformers.AutoModelForImageClassification.from_pretrained(path), inputs
    path, inputs = tiny.save_text_model(folder, family), {"input_ids": IDS, "labels": torch.tensor([0, 1])}
    return transformers.AutoModelForSequenceClassification.from_pretrained(path), inputs


def trained(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2", "llama", "t5", "clip", "vit", "resnet"])
@pytest.mark.parametrize("strategy", ["vefa", "lora(rank=2)"])
def test_it_starts_as_no_change_trains_and_merges_into_an_ordinary_model(tmp_path, family, strategy):
    model, inputs = stock(family, tmp_path / "base")
    start, names = model(**inputs).loss, list(model.state_dict())
    assert clforget.adapt(model, strategy) is model
    torch.testing.assert_close(model(**inputs).loss, start)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        model(**inputs).loss.backward()
        optimizer.step()
    tuned = model(**inputs).loss
    assert tuned < start
    clforget.merge(model).save_pretrained(tmp_path / "merged")
    assert list(model.state_dict()) == names
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "merged")(**inputs).loss, tuned)


@pytest.mark.parametrize(("family", "head"), [("bert", {"classifier", "bert.pooler.dense"}), ("gpt2", set())])
def test_trainer_moves_the_scales_and_a_new_head_and_nothing_else(tmp_path, family, head):
    model, inputs = stock(family, tmp_path / "base")
    before = copy.deepcopy(clforget.adapt(model, "vefa").state_dict())
    rows = [{key: value[row].tolist() for key, value in inputs.items()} for row in (0, 1)]
    arguments = transformers.TrainingArguments("out", learning_rate=1e-2, max_steps=2, use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    moved = {name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])}
    assert moved == trained(model)
    assert {name.rpartition(".")[0] for name in moved if not name.endswith(".k")} == head
    assert sum(name.endswith(".k") for name in moved) == 2 * (6 if family == "bert" else 4)


def test_gradients_reach_the_scales_in_bf16_under_checkpointing(tmp_path):
    model, inputs = stock("llama", tmp_path)
    clforget.adapt(model.bfloat16().train(), "vefa").activation_checkpointing_enable()
    model(**inputs).loss.backward()
    assert all(w.dtype == torch.float32 and w.grad.any() for w in model.parameters() if w.requires_grad)


@pytest.mark.parametrize(("strategy", "dtype"), [("lora", torch.bfloat16), ("vefa", torch.float16)])
def test_merging_keeps_an_update_that_half_precision_would_round_away(tmp_path, strategy, dtype):
    model, inputs = stock("llama", tmp_path / "base")
    clforget.adapt(model.to(dtype), strategy)

    def logits(model):
        return copy.deepcopy(model).float()(**inputs).logits

    start = logits(model)
    model(**inputs).loss.backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-4).step()
    change = logits(model) - start
    clforget.merge(model).save_pretrained("merged")
    kept = transformers.AutoModelForCausalLM.from_pretrained("merged")
    kept.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq  # which `to` rounded, and no file holds
    assert (kept(**inputs).logits - start - change).norm() < 0.02 * change.norm()


@pytest.mark.parametrize("strategy", ["lora", "vera", "lorfa"])
def test_new_weights_of_a_bf16_model_are_in_fp32_and_can_be_saved(tmp_path, strategy):
    model, inputs = stock("llama", tmp_path)
    clforget.adapt(model.bfloat16(), strategy)(**inputs).loss.backward()
    assert {weight.grad.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    model.save_pretrained("saved")


def test_a_language_models_own_head_keeps_its_biases(tmp_path):
    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny.save_masked_model(tmp_path))
    assert {name.split(".")[0] for name in trained(clforget.adapt(model, "bitfit"))} == {"bert"}


def moved(model):
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight)
    return model.eval()


@pytest.mark.parametrize("strategy", ["vefa", "lora"])
def test_torchs_own_transformer_counts_the_adapter_when_scoring(strategy):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model, x, padding = moved(clforget.adapt(encoder, strategy)), torch.randn(2, 3, 8), torch.zeros(2, 3, dtype=bool)
    with torch.no_grad():
        scored = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(scored, model(x, src_key_padding_mask=padding), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("strategy", ["vefa", "lorfa"])
def test_merging_a_grouped_convolution_is_exact_or_refused(strategy):
    layers = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.Conv2d(8, 8, 3, groups=8))
    model, x = moved(clforget.adapt(layers, strategy)), torch.randn(1, 8, 4, 4)
    before = model(x)
    with nullcontext() if strategy == "vefa" else pytest.raises(UserError, match="mixes the groups"):
        clforget.merge(model)
    torch.testing.assert_close(model(x), before)


def test_a_plain_module_names_its_head():
    assert trained(clforget.adapt(tiny.mlp(), "vefa")) == {"0.k", "2.k"}
    assert trained(clforget.adapt(tiny.mlp(), "vefa", head="2")) == {"0.k", "2.weight", "2.bias"}


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("vefa+ewc", {}, "ewc needs clforget's own loop"),
        ("vefa(max_scale=1)", {}, "vefa needs clforget's own loop"),
        ("vefa(lr=0.1)", {}, "your own optimiser"),
        ("vefa(targets=['nowhere'])", {}, "nowhere"),
        ("vefa", {"head": "9"}, "no submodule '9'"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(strategy, options, message):
    model = tiny.mlp()
    with pytest.raises(UserError, match=message):
        clforget.adapt(model, strategy, **options)
    assert trained(model) == trained(tiny.mlp())


def test_adapting_twice_and_merging_what_cannot_be_merged_are_refused():
    with pytest.raises(UserError, match="no adapter"):
        clforget.merge(tiny.mlp())
    model = clforget.adapt(tiny.mlp(), "adapter")
    with pytest.raises(UserError, match="already"):
        clforget.adapt(model, "vefa")
    with pytest.raises(UserError, match="cannot be merged"):
        clforget.merge(model)
