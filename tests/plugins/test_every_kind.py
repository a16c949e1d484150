"""The strategies on the kinds that the model's pre-trained head answers."""

import pytest
import tiny
import torch
from torch.nn import functional

from clforget import UserError
from clforget.evaluation import inference
from clforget.models.hf.causal_lm import CausalModel
from clforget.plugin_system.registry import Registry

GENERATION = {"kind": "text-generation", "labels": ("yes", "no at all", "x")}
#: Each family, with a sequence of all the kinds that it can run.
SEQUENCES = {
    "gpt2": ["text-classification", "text-generation", "language-modeling", "multiple-choice"],
    "llama": ["multiple-choice", "text-generation"],
    "t5": ["text-generation", "text-classification", "multiple-choice"],
    "masked roberta": ["language-modeling", "text-classification"],
    "clip": ["zero-shot-classification", "image-classification", "zero-shot-classification"],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: tiny.load(tmp_path_factory.mktemp("model"), family) for family in SEQUENCES}


def loss_on(learner, task):
    return learner.network(learner.network.collate(task.train)).loss.item()


@pytest.mark.parametrize("family", SEQUENCES)
@pytest.mark.parametrize("strategy", ["naive", "joint", "lora+ewc(strength=1)", "vefa+coai(alignment='kl')", "coai"])
def test_every_task_of_a_mixed_sequence_is_learnt(models, family, strategy):
    learner, untrained = (tiny.learner_for(models[family], strategy) for _ in range(2))
    for number, kind in enumerate(SEQUENCES[family]):
        task = tiny.task_for(models[family], str(number), kind=kind, count=6, batch_size=6, epochs=4, lr=1e-3)
        learner.learn(task)
        untrained.add_task(task)
        assert loss_on(learner, task) < loss_on(untrained, task)


@pytest.mark.parametrize("family", ["bert", "gpt2", "vit"])
def test_every_strategy_trains_a_model_that_is_stored_in_bf16(tmp_path, family):
    model = tiny.load(tmp_path, family)
    model.backbone.bfloat16()
    for strategy in [*Registry().strategies, "lora+r3f", "vefa+freelb", "bitfit+wise_ft"]:
        if strategy in ("er_ace", "extendner", "zscl") or (strategy == "rehearse" and family != "gpt2"):
            continue
        learner = tiny.learner_for(model, strategy.replace("ranpac", "ranpac(features=8)"))
        for name in "ab":
            learner.learn(task := tiny.task_for(model, name, count=4))
        assert inference.logits(learner, task, task.test).isfinite().all(), strategy


@pytest.mark.parametrize("family", ["gpt2", "t5", "masked roberta", "clip"])
def test_lwf_keeps_the_models_own_head_during_a_classification(models, family):
    model, moved = models[family], {}
    kind = next(kind for kind in SEQUENCES[family] if kind not in ("text-classification", "image-classification"))
    first = tiny.task_for(model, "first", kind=kind, lr=1e-4)
    second = tiny.task_for(model, "second", epochs=5, lr=3e-3)
    for strategy in ("naive", "lwf(strength=10)", "lwf(strength=10, ask_own_head=False)"):
        learner = tiny.learner_for(model, strategy)
        learner.learn(first)
        batch = learner.network.collate(first.train)
        before = learner.network(batch).logits.detach().log_softmax(1)
        learner.learn(second)
        after = learner.network(batch).logits.log_softmax(1)
        moved[strategy] = functional.kl_div(after, before, log_target=True, reduction="batchmean").item()
    assert moved["lwf(strength=10)"] < moved["naive"] / 2
    assert moved["lwf(strength=10, ask_own_head=False)"] == pytest.approx(moved["naive"])


def test_isolated_refuses_a_task_id_that_comes_again(bert):
    learner = tiny.learner_for(bert, "isolated")
    first, second = (tiny.task_for(bert, name, head="one") for name in "ab")
    first.has_task_id = second.has_task_id = True
    learner.learn(first)
    with pytest.raises(UserError, match="b has that of an earlier task"):
        learner.learn(second)


@pytest.mark.parametrize("fisher", ["sampled", "batched"])
def test_ewc_passes_over_a_task_that_reaches_nothing_it_holds(models, fisher):
    learner = tiny.learner_for(models["gpt2"], f"frozen+ewc(fisher='{fisher}')")
    learner.learn(tiny.task_for(models["gpt2"], head="shared"))
    before = dict(learner.state_dict()["ewc"]["penalties"][0]["fisher"])
    learner.learn(tiny.task_for(models["gpt2"], **GENERATION))
    torch.testing.assert_close(learner.state_dict()["ewc"]["penalties"][0]["fisher"], before)


def test_a_references_head_learns_whatever_the_scenarios_rate(bert):
    reference = tiny.task_for(bert, "known", count=30, head_lr=0)
    run = tiny.learner_for(bert, references=[reference]).run
    output = run.forward(next(run.batches(run.reference("known").train, 30)))
    assert (output.logits.argmax(1) == output.targets).float().mean() > 0.8


def test_frozen_leaves_a_generative_model_as_it_came(models):
    learner = tiny.learner_for(models["gpt2"], "frozen+coai")
    for kind in SEQUENCES["gpt2"]:
        learner.learn(tiny.task_for(models["gpt2"], kind, kind=kind))
    assert all(name.startswith("heads.text-classification") for name in learner.changed_weights())


@pytest.mark.parametrize("family", SEQUENCES)
def test_a_batch_of_several_kinds_gives_each_example_its_own_loss(models, family):
    learner = tiny.learner_for(models[family])
    tasks = [
        tiny.task_for(models[family], str(n), kind=kind, count=3, seed=n) for n, kind in enumerate(SEQUENCES[family])
    ]
    for task in tasks:
        learner.add_task(task)
    network = learner.network
    mixed = network(network.collate([example for task in tasks for example in task.train]))
    apart = [network(network.collate(task.train)) for task in tasks]
    for part in ("losses", "representation"):
        expected = torch.cat([getattr(output, part) for output in apart])
        torch.testing.assert_close(getattr(mixed, part), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(mixed.loss, torch.stack([output.loss for output in apart]).mean())


def test_accumulation_weighs_every_target_token_alike(models):
    ends = []
    for batch_size, accumulate in ((6, 1), (2, 3)):
        learner = tiny.learner_for(models["gpt2"])
        settings = {"batch_size": batch_size, "accumulate": accumulate, "optimizer": "sgd", "lr": 0.1}
        learner.learn(tiny.task_for(models["gpt2"], **GENERATION, **settings))
        ends.append(tiny.weights_of(learner))
    torch.testing.assert_close(*ends, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("strategy", ["naive", "lora", "vefa"])
@pytest.mark.parametrize(
    ("family", "kind"), [(family, kind) for family in ("gpt2", "t5", "clip") for kind in SEQUENCES[family][:2]]
)
def test_the_fisher_is_that_of_a_loop_over_examples(models, family, kind, strategy):
    learner = tiny.learner_for(models[family], f"{strategy}+ewc(fisher='empirical')")
    task = tiny.task_for(models[family], kind=kind, count=5, labels=GENERATION["labels"])
    learner.learn(task)
    weights = learner.run.trainable()
    expected = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for example in task.train:
        output = learner.network(learner.network.collate([example]))
        nll = functional.cross_entropy(output.logits, output.targets.long(), reduction="sum")
        gradients = torch.autograd.grad(nll, list(weights.values()), materialize_grads=True)
        for name, gradient in zip(weights, gradients, strict=True):
            expected[name] += gradient.square() / 5
    torch.testing.assert_close(learner.state_dict()["ewc"]["penalties"][0]["fisher"], expected, atol=1e-5, rtol=2e-3)


def test_the_exact_fisher_of_a_vocabulary_is_refused(models):
    with pytest.raises(UserError, match='Use "sampled"'):
        tiny.learner_for(models["gpt2"], "ewc(fisher='exact')").learn(tiny.task_for(models["gpt2"], **GENERATION))


@pytest.mark.parametrize("kind", ["language-modeling", "text-classification"])
def test_a_protected_reference_moves_less_in_the_first_task(models, kind):
    model = models["gpt2"]
    reference = tiny.task_for(model, "general", kind=kind, count=24, seed=5)
    moved = {}
    for strategy in ("ewc", "ewc(protect='general')"):
        learner = tiny.learner_for(model, strategy, references=[reference])
        batch = learner.network.collate(learner.run.reference("general").train)
        before = learner.network(batch)
        learner.learn(tiny.task_for(model, epochs=4, lr=3e-3, **GENERATION))
        moved[strategy] = learner.network(batch).divergence_from(before).mean()
        assert not learner.network.heads
    assert moved["ewc(protect='general')"] < moved["ewc"] / 3


def test_vefa_gives_gpt2s_query_and_value_a_scale_each_and_leaves_its_key(models):
    learner = tiny.learner_for(models["gpt2"], "vefa(targets=None)")
    learner.learn(tiny.task_for(models["gpt2"], **GENERATION))
    scaled = learner.run.backbone.transformer.h[0].attn.c_attn
    query, key, value = scaled.layer.weight.split(16, dim=1)
    merged = torch.cat([query * (1 + scaled.k[0, :, None]), key, value * (1 + scaled.k[1, :, None])], dim=1)
    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(scaled(x), x @ merged + scaled.layer.bias)
    assert scaled.k.abs().min() > 0


def test_a_tied_weight_is_stored_once_and_restored_everywhere(models):
    learner, resumed = (tiny.learner_for(models["t5"]) for _ in range(2))
    learner.learn(tiny.task_for(models["t5"], **GENERATION))
    stored = learner.changed_weights()
    assert len(stored) == len(list(learner.network.parameters()))
    resumed.restore(stored, learner.state_dict())
    torch.testing.assert_close(tiny.weights_of(resumed), tiny.weights_of(learner), atol=0, rtol=0)


@pytest.mark.parametrize("strategy", ["lora+coai", "vefa+ewc", "coai"])
def test_bf16_with_gradient_checkpointing_trains_as_bf16_without(tmp_path, strategy):
    model = CausalModel.load(tiny.save_generative_model(tmp_path, "llama"), dtype="bfloat16")
    ends = []
    for recompute in (True, False):
        learner = tiny.learner_for(model, strategy)
        task = tiny.task_for(model, gradient_checkpointing=recompute, **GENERATION)
        learner.learn(task)
        assert not learner.network.recomputes  # or a model made from this one would recompute through it
        ends.append((learner.changed_weights(), inference.texts(learner, task, task.test)))
    torch.testing.assert_close(ends[0][0], ends[1][0])
    assert ends[0][1] == ends[1][1]
    assert {weight.dtype for weight in ends[0][0].values()} == {torch.float32}
