import copy

import pytest
import tiny
import torch
import transformers
from peft import IA3Config, inject_adapter_in_model

import clforget
from clforget.models.hf.encoder import TextModel
from clforget_plugins.vefa import ScaledInputs


def scaled_layers(learner):
    return {path: layer for path, layer in learner.run.backbone.named_modules() if isinstance(layer, ScaledInputs)}


@pytest.mark.parametrize(("family", "text"), [("bert", "vefa(targets=None)"), ("roberta", "vefa"), ("resnet", "vefa")])
def test_vefa_is_pefts_ia3_with_scales_of_one_plus_k(tmp_path, family, text):
    model = tiny.load(tmp_path, family)
    learner, task = tiny.learner_for(model, text), tiny.task_for(model)
    learner.learn(task)
    layers = scaled_layers(learner)
    config = IA3Config(target_modules=list(layers), feedforward_modules=list(layers))
    ia3 = inject_adapter_in_model(config, copy.deepcopy(model.backbone))
    scales = [ia3.get_submodule(path).ia3_l["default"] for path in layers]
    for scale, layer in zip(scales, layers.values(), strict=True):
        assert layer.k.abs().max() > 1e-3
        scale.data = (1 + layer.k.data).view_as(scale)

    inputs = learner.network.collate(task.train).inputs
    ours, theirs = (
        model.run_backbone(learner.run.backbone, inputs).representation,
        model.run_backbone(ia3, inputs).representation,
    )
    torch.testing.assert_close(ours, theirs)
    our_gradients = torch.autograd.grad(ours.sin().sum(), [layer.k for layer in layers.values()])
    for found, expected in zip(our_gradients, torch.autograd.grad(theirs.sin().sum(), scales), strict=True):
        torch.testing.assert_close(found.flatten(), expected.flatten(), atol=1e-5, rtol=1e-4)


def test_the_model_starts_unchanged(bert):
    learner, task = tiny.learner_for(bert, "vefa"), tiny.task_for(bert)
    learner.add_task(task)
    inputs = learner.network.collate(task.train).inputs
    assert torch.equal(
        bert.run_backbone(learner.run.backbone, inputs).representation,
        bert.run_backbone(bert.backbone, inputs).representation,
    )


def test_roberta_bases_shape_has_the_papers_count_of_weights():
    config = transformers.RobertaConfig(vocab_size=32, intermediate_size=8)
    model = TextModel(transformers.RobertaForSequenceClassification(config), tokenizer=None, missing=[])
    scales = tiny.learner_for(model, "vefa(targets=None)").run.trainable(head=False)
    assert sum(k.numel() for k in scales.values()) == 18_432


def test_max_scale_bounds_k(bert):
    learner = tiny.learner_for(bert, "vefa(lr=0.1, max_scale=0.05)")
    learner.learn(tiny.task_for(bert))
    assert max(layer.k.abs().max().item() for layer in scaled_layers(learner).values()) == pytest.approx(0.05)


def test_weight_decay_pulls_k_to_zero_at_vefas_own_rate(steady_bert):
    ends = []
    for decay in (0, 0.5):
        learner = tiny.learner_for(steady_bert, f"vefa(lr=0.1, weight_decay={decay})")
        k = next(iter(scaled_layers(learner).values())).k
        k.data.fill_(2.0)
        learner.learn(tiny.task_for(steady_bert, count=4))
        ends.append(k.detach())
    torch.testing.assert_close(ends[0] - ends[1], torch.full_like(k, 0.1 * 0.5 * 2.0))


def test_a_fused_projections_query_and_value_each_get_their_own_k(tmp_path):
    model = tiny.load(tmp_path, "deberta")
    learner = tiny.learner_for(model, "vefa(targets=None)")
    assert learner.learn(tiny.task_for(model)).trainable_parameters == 2 * 2 * 16
    path, x = "encoder.layer.0.attention.self", torch.randn(1, 5, 16)
    attention, original = learner.run.backbone.get_submodule(path), model.backbone.get_submodule(path).in_proj

    def parts(outputs):  # as the model itself takes them apart
        return attention.transpose_for_scores(outputs).chunk(3, dim=-1)

    k_query, k_value = attention.in_proj.k
    assert not torch.allclose(k_query, k_value)
    expected = [parts(original(x * (1 + k)))[index] for index, k in enumerate([k_query, 0, k_value])]
    torch.testing.assert_close(list(parts(attention.in_proj(x))), expected)


ALL_OF_BERT = {"query", "key", "value", "dense"}


@pytest.mark.parametrize(
    ("family", "text", "layers", "lr"),
    [
        ("bert", "vefa", ALL_OF_BERT, 0.02),
        ("dinov2", "vefa", {"q_proj", "k_proj", "v_proj", "o_proj", "fc1", "fc2"}, 0.01),
        ("llama", "vefa", {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}, 0.01),
        ("gpt2", "vefa", {"c_attn", "c_proj", "c_fc"}, 0.01),
        ("t5", "vefa", {"q", "k", "v", "o", "wi", "wo"}, 0.03),
        ("clip", "vefa", {"q_proj", "v_proj"}, 0.01),
        ("bert", "vefa(lr=0.5)", ALL_OF_BERT, 0.5),
        ("bert", "vefa(targets=None)", {"query", "value"}, 0.01),
    ],
)
def test_its_defaults_go_by_the_kind_of_model_also_in_a_users_loop(tmp_path, family, text, layers, lr):
    model = tiny.load(tmp_path, family)
    learner = tiny.learner_for(model, text)
    assert {path.split(".")[-1] for path in scaled_layers(learner)} == layers
    assert {rate.lr for rate in learner.run._rates.values()} == {lr}
    adapted = clforget.adapt(copy.deepcopy(model.backbone), text.replace("lr=0.5", ""))
    assert {p.split(".")[-1] for p, layer in adapted.named_modules() if isinstance(layer, ScaledInputs)} >= layers
    assert sum(isinstance(layer, ScaledInputs) for layer in adapted.modules()) == len(scaled_layers(learner))
