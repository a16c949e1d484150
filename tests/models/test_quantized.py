"""4-bit and 8-bit weights, against an ordinary model that holds the same rounded values."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from exports import from_card, predictions, text_task

import clforget
from clforget import UserError
from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.quantized import QuantizedWeight, dequantized
from clforget.models.shared_weights import bytes_of, fp32_copy
from clforget.runner.model_loading import load_source

bitsandbytes = import_bitsandbytes()
WIDE = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}


def load(folder, bits, dtype="float32"):
    return load_source({"id": folder, "revision": None, "dtype": dtype, "modality": "text", "quantize": bits})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_generative_model(tmp_path_factory.mktemp("llama"), "llama", **WIDE)


@pytest.mark.parametrize(("bits", "bytes_a_weight", "error"), [("4bit", 0.5625, 0.1), ("8bit", 1.0625, 0.01)])
def test_the_layers_are_small_and_near_their_values(llama, bits, bytes_a_weight, error):
    plain, weights = load(llama, None).backbone.state_dict(), dict(load(llama, bits).backbone.named_parameters())
    quantized = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedWeight)}
    assert len(quantized) == 2 * 7
    assert bytes_of(quantized.values()) <= bytes_a_weight * sum(weight.numel() for weight in quantized.values())
    for name, weight in quantized.items():
        tiny.assert_near(dequantized(weight), plain[name], error)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("bits", "text"),
    [("8bit", "lora")]
    + [
        ("4bit", text)
        for text in (
            "lora+ewc",
            "vefa+coai",
            "nullspace(rank=2)",
            "olora",
            "vera(rank=4)",
            "lora+lwf",
            "lora+replay+si",
        )
    ],
)
def test_an_adapter_trains_as_on_the_rounded_values(llama, bits, text, device):
    model = load(llama, bits)
    rounded = model.trained_further(fp32_copy(model.backbone).requires_grad_(), None, "rounded")
    first, second = (tiny.task_for(model, name, kind="text-generation", count=4, seed=ord(name)) for name in "ab")
    found, expected = (
        tiny.first_gradients(own, second, text, device=device, tasks_before=[first]) for own in (model, rounded)
    )
    tiny.assert_near(found[1], expected[1], 1e-3 if device == "cpu" else 0.1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_backward_pass_keeps_no_dequantized_weight(llama, dtype):
    model, kept = load(llama, "4bit", dtype), []
    learner, task = tiny.learner_for(model, "lora"), tiny.task_for(model, kind="text-generation")
    learner.add_task(task)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        learner.network(learner.network.collate(task.train[:1]))
    assert {type(tensor) for tensor in kept if sorted(tensor.shape) == [64, 128]} == {QuantizedWeight}


@pytest.mark.parametrize(
    ("family", "bits", "strategy", "kind"),
    [
        ("llama", "4bit", "lora+ewc", "text-generation"),
        ("llama", 8, "vefa", "text-classification"),
        ("gpt2", 4, "nullspace(rank=2)", "text-classification"),
    ],
)
def test_a_run_exports_whole_and_as_an_adapter(family, bits, strategy, kind):
    base = tiny.save_generative_model(Path("base").resolve(), family, **WIDE)
    tasks = [text_task(name, ["yes", "no"], kind=kind)[0] for name in ("first", "second")]
    model = {"id": base, "quantize": bits, "dtype": "float32"}
    results = clforget.run({"model": model, "train": {"epochs": 1}, "tasks": tasks}, strategies=strategy)
    texts = [text for text, _ in tiny.text_rows(12, ["yes", "no"], "secondtest")]
    for adapter in (False, True):
        folder = clforget.export(results, to=f"model-{adapter}", adapter=adapter)
        answer = from_card(folder)["answer"]
        if kind == "text-classification":
            assert [answer(text) for text in texts] == predictions(results, "second")
    assert json.loads((folder / "clforget.json").read_text())["base"]["quantize"] == f"{str(bits)[0]}bit"


def test_4_bits_are_those_of_transformers_own_loader(llama):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama, quantization_config=settings, device_map="cpu")
    ours, stock = (model.model.layers[1].mlp.up_proj.weight for model in (load(llama, "4bit").backbone, theirs))
    assert torch.equal(dequantized(ours), bitsandbytes.functional.dequantize_4bit(stock.data, stock.quant_state))


@pytest.mark.parametrize("strategy", ["naive", "ewc"])
def test_training_the_quantized_weights_is_refused(llama, strategy):
    scenario = {"model": {"id": llama, "quantize": "4bit"}, "tasks": [text_task("first", ["a", "b"])[0]]}
    with pytest.raises(UserError, match="Join an adapter such as lora"):
        clforget.run(scenario, strategies=strategy)
