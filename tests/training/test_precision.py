"""The choice of precision, and fp16's loss scaling."""

import pytest
import tiny
import torch

import clforget
from clforget.errors import Diverged
from clforget.models.network import precision
from clforget.training.loss_scaling import FIRST_SCALE, LossScaler


@pytest.mark.parametrize(("slope", "halvings"), [(1e-9, 0), (1000.0, 8)])
def test_a_gradient_that_fp16_would_lose_comes_out_true(slope, halvings):
    weight, scaler = torch.ones(3, requires_grad=True), LossScaler()
    assert torch.autograd.grad(weight.half().float().sum() * 1e-9, weight)[0].sum() == 0
    for _ in range(2):
        scaler.backward(weight.half().float().sum() * slope)
    assert weight.grad.tolist() == pytest.approx([2 * slope] * 3, rel=1e-2, abs=0)
    assert scaler.scale == FIRST_SCALE / 2**halvings


def test_a_gradient_that_no_scale_makes_finite_is_divergence():
    with pytest.raises(Diverged, match="precision: fp32"):
        LossScaler().backward(torch.zeros(1, requires_grad=True).sqrt().sum())


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("text", ["naive", "lora+ewc(fisher='empirical')", "coai", "si", "agem", "lwf"])
def test_fp16_follows_fp32(tmp_path, text, device):
    model, found = tiny.load(tmp_path, **tiny.NO_DROPOUT), []
    first, second = (tiny.task_for(model, name, seed=ord(name), optimizer="sgd", count=4) for name in "ab")
    for model.precision in ("fp16", "fp32"):
        found.append(tiny.first_gradients(model, second, text, device=device, tasks_before=[first])[1])
    tiny.assert_near(*found, 0.02)
    assert not torch.equal(*found)


@pytest.mark.parametrize(
    ("family", "has_bf16", "chosen", "expected"),
    [
        ("bert", True, "auto", "bf16"),
        ("bert", False, "auto", "fp16"),
        ("t5", False, "auto", "fp32"),
        ("bert", True, "fp32", "fp32"),
    ],
)
def test_the_precision_on_a_gpu(tmp_path, monkeypatch, family, has_bf16, chosen, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    model = tiny.load(tmp_path, family)
    model.precision = chosen
    assert precision(model, torch.device("cuda")) == expected


def test_a_scenario_chooses_the_precision_and_its_run_exports(scenario):
    results = clforget.run(scenario, strategies="lora", overrides={"model.precision": "fp16"}, device="cpu")
    assert results.runs[0].precision == "fp16"
    assert (clforget.export(results, to="model") / "model.safetensors").exists()
