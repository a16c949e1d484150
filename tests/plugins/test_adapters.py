"""The strategies that decide what trains, and wise_ft on top of them."""

import copy

import peft
import pytest
import tiny
import torch
from torch.nn import functional

from clforget import UserError
from clforget.evaluation import inference
from clforget.models.layers import merge_adapters


def outputs(learner, task):
    return inference.logits(learner, task, task.train)


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2", "llama", "t5", "dinov2", "vit", "resnet", "siglip"])
@pytest.mark.parametrize("strategy", ["lorfa", "adapter", "olora", "nullspace"])
def test_an_adapter_starts_as_no_change_and_then_learns(tmp_path, family, strategy):
    model = tiny.load(tmp_path, family)
    learner, plain, task = tiny.learner_for(model, strategy), tiny.learner_for(model), tiny.task_for(model, count=8)
    before = inference.representations(plain, task, task.train)
    torch.testing.assert_close(inference.representations(learner, task, task.train), before)
    learner.learn(task)
    assert not torch.allclose(inference.representations(learner, task, task.train), before, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "resnet"])
def test_lorfa_is_the_layer_with_its_weight_times_one_plus_b_a(tmp_path, family):
    model = tiny.load(tmp_path, family)
    learner, task = tiny.learner_for(model, "lorfa(rank=2, lr=0.1)"), tiny.task_for(model)
    learner.learn(task)
    merged, inputs = copy.deepcopy(model.backbone), learner.network.collate(task.train).inputs
    for path in tiny.learner_for(model).run.target_layers():
        A, B = (layer.weight for layer in learner.run.backbone.get_submodule(path).mix)
        weight = merged.get_submodule(path).weight
        weight.data = torch.einsum("oi...,ij->oj...", weight, torch.eye(len(B)) + B @ A).detach().contiguous()
    torch.testing.assert_close(
        model.run_backbone(learner.run.backbone, inputs)[0], model.run_backbone(merged, inputs)[0]
    )


def test_vera_scales_one_shared_random_update_by_two_vectors(bert):
    learner = tiny.learner_for(bert, "vera(rank=4)")
    assert learner.learn(tiny.task_for(bert)).trainable_parameters == 4 * (16 + 4)
    query, value = (
        learner.run.backbone.get_submodule(f"encoder.layer.1.attention.self.{n}") for n in ("query", "value")
    )
    A, B, x = query.vera_A["default"], query.vera_B["default"], torch.randn(3, 16)
    b, d = value.vera_lambda_b["default"], value.vera_lambda_d["default"]
    torch.testing.assert_close(value(x), value.base_layer(x) + x @ (b.diag() @ B @ d.diag() @ A).T)
    assert b.abs().min() > 0


def test_bitfit_changes_the_biases_alone(bert):
    learner = tiny.learner_for(bert, "bitfit")
    learner.learn(tiny.task_for(bert))
    changed = {name.removeprefix("backbone.") for name in learner.changed_weights() if name.startswith("backbone.")}
    assert changed == {name for name, _ in bert.backbone.named_parameters() if name.split(".")[-1] == "bias"}


@pytest.mark.parametrize(
    ("family", "strategy", "cause"), [("llama", "bitfit", "no biases"), ("resnet", "vera", "conv")]
)
def test_a_model_with_nothing_to_adapt_is_refused(tmp_path, family, strategy, cause):
    with pytest.raises(UserError, match=cause):
        tiny.learner_for(tiny.load(tmp_path, family), strategy)


def test_adapter_puts_a_bottleneck_before_the_residual(steady_bert):
    learner = tiny.learner_for(steady_bert, "adapter(size=4, lr=0.1)")
    learner.learn(tiny.task_for(steady_bert))
    part, x, residual = learner.run.backbone.encoder.layer[0].output, torch.randn(3, 32), torch.randn(3, 16)
    down, _, up = part.dense.bottleneck
    h = steady_bert.backbone.encoder.layer[0].output.dense(x)
    expected = h + functional.gelu(h @ down.weight.T + down.bias) @ up.weight.T + up.bias
    torch.testing.assert_close(part(x, residual), part.LayerNorm(expected + residual))


@pytest.mark.parametrize(
    ("family", "count"),
    [("bert", 4), ("distilbert", 4), ("gpt2", 4), ("llama", 4), ("gpt_neox", 4), ("t5", 10), ("dinov2", 4), ("vit", 4)],
)
def test_adapter_finds_the_end_of_every_attention_and_feed_forward_part(tmp_path, family, count):
    learner = tiny.learner_for(tiny.load(tmp_path, family), "adapter(size=4)")
    assert sum(weight.numel() for weight in learner.run.trainable().values()) == count * (2 * 16 * 4 + 16 + 4)


def test_olora_adds_frozen_and_active_adapters_and_penalises_their_overlap(bert):
    learner = tiny.learner_for(bert, "olora(rank=2, alpha=6, strength=0.3, lr=0.05)")
    layers = [layer for layer in learner.run.backbone.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    assert "olora" not in learner.learn(tiny.task_for(bert, "a")).losses[0]
    learner.learn(tiny.task_for(bert, "b"))
    before = tiny.weights_of(learner)
    record = learner.learn(tiny.task_for(bert, "c"))
    assert record.trainable_parameters == 4 * 2 * 2 * 16
    torch.testing.assert_close({name: tiny.weights_of(learner)[name] for name in before}, before, atol=0, rtol=0)

    initial, overlap = learner.run.initial_weights(), 0
    for name in (name for name in initial if "lora_A.task3" in name):
        for earlier in ("default", "task2"):
            overlap += sum(abs(old @ new) for old in before[name.replace("task3", earlier)] for new in initial[name])
    assert record.losses[0]["olora"] == pytest.approx(0.3 * overlap.item(), rel=1e-5)
    assert record.losses[-1]["olora"] < record.losses[0]["olora"]

    layer, x = layers[0], torch.randn(3, 16)
    updates = [3 * layer.lora_B[name].weight @ layer.lora_A[name].weight for name in ("default", "task2", "task3")]
    assert all(update.abs().max() > 0 for update in updates)
    torch.testing.assert_close(layer(x), layer.base_layer(x) + x @ sum(updates).T)


def test_isolated_answers_each_task_as_if_it_were_the_only_one(steady_bert):
    learner, alone, skipping = (tiny.learner_for(steady_bert, "isolated(lr=0.05)") for _ in range(3))
    first, second, probe = (tiny.task_for(steady_bert, name, seed=ord(name)) for name in "abp")
    learner.learn(first)
    learner.learn(second)
    alone.learn(first)
    assert torch.equal(outputs(learner, first), outputs(alone, first))

    skipping.add_task(first)
    skipping.learn(second)
    assert torch.equal(outputs(learner, second), outputs(skipping, second))
    untouched = inference.representations(tiny.learner_for(steady_bert), probe, probe.train)
    torch.testing.assert_close(inference.representations(learner, probe, probe.train), untouched)


def by_peft(learner):
    backbone = copy.deepcopy(learner.run.backbone)
    for path, layer in list(backbone.named_modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            backbone.set_submodule(path, layer.base_layer)
    return backbone


@pytest.mark.parametrize(
    ("family", "base"),
    [("bert", "naive"), ("resnet", "naive"), ("bert", "lora(lr=0.1)"), ("gpt2", "olora(lr=0.1)"), ("resnet", "lora")],
)
def test_wise_ft_scores_a_mix_of_merged_weights_and_leaves_training_alone(tmp_path, family, base):
    model = tiny.load(tmp_path, family)
    learner, plain = tiny.learner_for(model, f"{base}+wise_ft(alpha=0.3)"), tiny.learner_for(model, base)
    for name in "ab":
        task = tiny.task_for(model, name)
        learner.learn(task)
        plain.learn(task)
        found = outputs(learner, task)
    torch.testing.assert_close(tiny.weights_of(learner), tiny.weights_of(plain), atol=0, rtol=0)

    mixed, pretrained = by_peft(plain), model.backbone.state_dict()
    mixed.load_state_dict({name: 0.7 * pretrained[name] + 0.3 * value for name, value in mixed.state_dict().items()})
    features = model.run_backbone(mixed, plain.network.collate(task.train).inputs).representation
    torch.testing.assert_close(found, plain.network.head("b")(features), atol=1e-4, rtol=1e-4)


def test_wise_ft_at_zero_is_a_classifier_as_it_came_head_and_all(tmp_path):
    model = tiny.load(tmp_path, labels=["x", "y", "z"])
    learner, untouched = tiny.learner_for(model, "vefa+wise_ft(alpha=0)"), tiny.learner_for(model)
    learner.learn(task := tiny.task_for(model, head="shared"))
    torch.testing.assert_close(outputs(learner, task), outputs(untouched, task))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("strategy", ["lora", "olora", "vera(rank=4)", "vefa", "vefa(targets='all')", "lorfa"])
def test_an_adapter_says_what_it_adds_and_that_is_what_it_computes(tmp_path, monkeypatch, family, strategy):
    learner = tiny.learner_for(model := tiny.load(tmp_path, family), strategy)
    for seed, name in enumerate("ab"):
        learner.learn(tiny.task_for(model, name, seed=seed))
    measured = merge_adapters.effective_weight
    monkeypatch.delattr(merge_adapters, "effective_weight")
    for _, layer, wrapper in merge_adapters.adapted(learner.network.backbone, learner.run._layers):
        merged = merge_adapters.merged_weight(layer, wrapper)
        assert not torch.equal(merged, layer.weight)
        torch.testing.assert_close(merged.T if family == "gpt2" else merged, measured(wrapper, layer))
