import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from clforget.evaluation.diagnostics.intruder_dimensions import (
    Damage,
    intruder_values,
    least_intrusion,
    principal_basis,
)
from clforget.models.layers.merge_adapters import effective_weight
from clforget_plugins.vefa import ScaledInputs, ScaledParts

pytestmark = pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd layer with groups")
LAYERS = {
    "linear": lambda: nn.Linear(5, 300),
    "gpt2": lambda: Conv1D(6, 4),
    "1d": lambda: nn.Conv1d(4, 6, 3, stride=2, padding=3, dilation=2),
    "2d": lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 2), dilation=(1, 2)),
    "3d": lambda: nn.Conv3d(2, 3, 2, stride=2, padding="valid"),
    "grouped": lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2),
    "same": lambda: nn.Conv2d(2, 3, (4, 3), padding="same", padding_mode="circular"),
    "reflected": lambda: nn.Conv1d(2, 3, 2, padding=4, padding_mode="reflect"),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def matrix(layer):
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight.flatten(1)).detach().float()


def with_lora(original, **options):
    model = nn.Sequential(copy.deepcopy(original))
    config = LoraConfig(r=2, target_modules=["0"], fan_in_fan_out=isinstance(original, Conv1D), **options)
    return inject_adapter_in_model(config, model).eval()[0]


def orthogonal(size):
    return torch.linalg.qr(torch.randn(size, size)).Q


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", LAYERS)
def test_an_untouched_layer_has_its_own_weight_wrapped_or_not(kind, dtype):
    original = LAYERS[kind]().to(dtype)
    nn.init.constant_(original.bias, 1000)
    for layer in [original, with_lora(original)]:
        torch.testing.assert_close(effective_weight(layer, original), matrix(original), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "dora"), [("linear", False), ("linear", True), ("gpt2", False), ("2d", False), ("3d", False)]
)
def test_lora_has_the_weight_that_peft_merges(kind, dora):
    original = LAYERS[kind]()
    layer = with_lora(original, use_dora=dora, lora_dropout=0.5)
    nn.init.normal_(layer.lora_B["default"].weight)
    measured = effective_weight(layer, original)
    layer.merge()
    torch.testing.assert_close(measured, matrix(layer.base_layer))


@pytest.mark.parametrize("kind", ["linear", "1d", "2d"])
def test_a_small_update_of_bf16_weights_survives_autocast_and_inference_mode(kind):
    with torch.inference_mode(), torch.autocast("cpu"):
        original = LAYERS[kind]().bfloat16()
        layer = ScaledInputs(original)
        layer.k.normal_(std=1e-4)
        delta = effective_weight(layer, original) - matrix(original)
        torch.testing.assert_close(delta, (original.weight * layer.k).flatten(1), rtol=0, atol=1e-7)
    assert original.weight.dtype == torch.bfloat16


def test_each_part_of_a_fused_projection_has_its_own_scale():
    original = nn.Linear(4, 6)
    layer = ScaledParts(original, [torch.tensor([0, 3]), torch.tensor([2, 5])])
    query, value = nn.init.normal_(layer.k).detach()
    scales = 1 + torch.stack([query, torch.zeros(4), value] * 2)
    torch.testing.assert_close(effective_weight(layer, original), matrix(original) * scales)
    assert layer.k.grad is None


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_tf32_rounds_nothing_and_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    for original in [nn.Linear(256, 256), nn.Conv2d(64, 64, 3, padding=1)]:
        layer = ScaledInputs(copy.deepcopy(original).cuda())
        assert torch.equal(effective_weight(layer, original).cpu(), matrix(original))
    assert (torch.backends.cudnn.enabled, torch.backends.cuda.matmul.fp32_precision) == (True, "tf32")


@pytest.mark.parametrize(
    ("powers", "rank"), [([99.1, 0.9, 0], 1), ([98.9, 1.1, 0], 2), ([60, 38, 2], 3), ([0, 0, 0], 0)]
)
def test_the_basis_is_the_fewest_vectors_that_hold_the_share(powers, rank):
    left = orthogonal(7)[:, :3]
    basis = principal_basis(left * torch.tensor(powers).sqrt() @ orthogonal(5)[:3])
    assert basis.shape == (7, rank)
    torch.testing.assert_close(basis @ basis.T, left[:, :rank] @ left[:, :rank].T)


@pytest.mark.parametrize(
    ("overlaps", "intruders"), [([1, 1, 1], 0), ([1, 0.55, 0.45], 1), ([0.1, 0.9, 0], 2), ([0, 0, 0], 3)]
)
def test_vectors_turned_mostly_out_of_the_subspace_are_intruders(overlaps, intruders):
    inside, outside, faint = orthogonal(9).split(3, dim=1)
    right, faint_right = orthogonal(6).split(3)
    values, kept = torch.tensor([5.0, 4, 3]), torch.tensor(overlaps)
    tuned = (inside * kept.sqrt() + outside * (1 - kept).sqrt()) * values @ right + 0.01 * faint @ faint_right
    assert len(intruder_values(principal_basis(inside * values @ right), tuned)) == intruders


def assert_traces(damage, delta, basis, inputs):
    moment = inputs.T @ inputs / len(inputs)
    outside = (torch.eye(len(basis)) - basis @ basis.T) @ delta
    assert damage.total == pytest.approx(float(torch.trace(delta @ moment @ delta.T)), rel=1e-4)
    assert damage.intruder == pytest.approx(float(torch.trace(outside @ moment @ outside.T)), rel=1e-4)


@pytest.mark.parametrize("original", [nn.Linear(4, 6), Conv1D(6, 4)])
def test_damage_is_the_trace_over_all_that_was_added(original):
    delta, basis = torch.randn(6, 4), orthogonal(6)[:, :2]
    batches = [torch.randn(2, 7, 4) + 1, torch.randn(3, 4).bfloat16(), torch.randn(4), torch.empty(0, 4)]
    damage = Damage(original, delta, basis)
    with torch.autocast("cpu"):
        for batch in batches:
            damage.add(batch)
    assert_traces(damage, delta, basis, torch.cat([batch.reshape(-1, 4).float() for batch in batches]))


@pytest.mark.parametrize("kind", ["2d", "grouped"])
def test_each_patch_of_a_convolution_is_one_input(kind):
    original, images = LAYERS[kind](), torch.randn(3, 4, 8, 9)
    delta, basis = torch.randn_like(matrix(original)), orthogonal(6)[:, :2]
    damage = Damage(original, delta, basis)
    original.register_forward_pre_hook(lambda _, inputs: damage.add(inputs[0]))
    original(images[:2])
    original(images[2])
    patches = nn.functional.unfold(images, original.kernel_size, original.dilation, original.padding, original.stride)
    assert_traces(damage, torch.block_diag(*delta.chunk(original.groups)), basis, patches.mT.flatten(0, 1))


def test_damage_is_none_until_there_is_an_input():
    damage = Damage(nn.Linear(2, 2), torch.eye(2), torch.eye(2))
    damage.add(torch.empty(0, 2))
    assert (damage.total, damage.intruder) == (None, None)


@pytest.mark.parametrize("seed", range(5))
def test_an_update_inside_the_column_space_brings_no_intruder(seed):
    torch.manual_seed(seed)
    weight = orthogonal(12)[:, :5] @ orthogonal(5)
    delta, basis = weight * torch.randn(5), principal_basis(weight)
    damage = Damage(nn.Linear(5, 12), delta, basis)
    damage.add(torch.randn(20, 5))
    assert len(intruder_values(basis, weight + delta)) == 0
    assert 0 <= damage.intruder < 1e-10 * damage.total


def bounded_damage(before, after, x, layer=None):
    basis = principal_basis(before)
    intrusion = least_intrusion(before, intruder_values(basis, after))
    damage = Damage(layer or nn.Linear(*reversed(before.shape)), after - before, basis, intrusion)
    for part in x.chunk(2):
        damage.add(part)
    return damage


def test_the_bound_on_a_case_worked_by_hand():
    """The second output is new, with σ = 6. Σ is diag(2, 1/2), and the weight's norm is 10."""
    before, after = torch.tensor([[10.0, 0], [0, 0]]), torch.tensor([[10.0, 0], [0, 6]])
    damage = bounded_damage(before, after, torch.tensor([[2.0, 0], [0, 1]]))
    assert damage.intruder == pytest.approx(36 / 2)
    assert damage.intruder_bound == pytest.approx((6 * 0.5**0.5 - 0.1 * 10) ** 2 / 2)


@pytest.mark.parametrize("convolves", [False, True])
def test_the_bound_is_never_above_the_damage_that_it_bounds(convolves):
    torch.manual_seed(0)
    layer, shape = (nn.Conv1d(2, 12, 3), (40, 2, 5)) if convolves else (nn.Linear(6, 12), (40, 6))
    bounds = []
    for size in torch.logspace(-2, 1, 20):
        before = torch.randn(12, 2) @ torch.randn(2, 6)
        damage = bounded_damage(before, before + size * torch.randn(12, 6), torch.randn(shape), layer)
        assert damage.intruder_bound <= damage.intruder
        bounds.append(damage.intruder_bound)
    assert bounds[0] == 0 < bounds[-1]
