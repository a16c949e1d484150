"""Each way of doing less, against the plain computation."""

from dataclasses import replace

import pytest
import tiny
import torch

import clforget
from clforget.evaluation import inference
from clforget.models.fast import cpu_dropout, cpu_matmul, sdpa_backend
from clforget.models.hf.family import FAMILIES
from clforget.models.network import Network
from clforget.models.text.base import TokenModel
from clforget.models.text.packing import block_mask
from clforget.training.ops import penalty


def loss_and_gradient(learner, batch):
    output = learner.network(batch)
    weights = [weight for weight in learner.network.parameters() if weight.requires_grad]
    return output.losses, output.representation, torch.autograd.grad(output.loss, weights, materialize_grads=True)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, None) for family, own in FAMILIES.items() if own.last_block),
        *[("gpt2", "text-generation"), ("llama", "multiple-choice"), ("masked roberta", "language-modeling")],
    ],
)
def test_the_last_block_runs_only_where_it_is_read(tmp_path, family, kind, monkeypatch):
    model = tiny.load(tmp_path, family)
    learner, task = tiny.learner_for(model), tiny.task_for(model, kind=kind)
    learner.add_task(task)
    trunk, rows = model._trunk(learner.network.backbone), []
    blocks, _, last = FAMILIES[trunk.config.model_type].last_block
    last = trunk.get_submodule(blocks)[-1].get_submodule(last)
    forward = last.forward
    monkeypatch.setattr(last, "forward", lambda x, *others: rows.append(x.shape[:2].numel()) or forward(x, *others))
    short, plain = (loss_and_gradient(learner, learner.network.collate(task.train, pack=p)) for p in (True, False))
    torch.testing.assert_close(short, plain, atol=2e-5, rtol=1e-4)
    assert rows[0] < rows[1] / 2
    with last.register_forward_hook(lambda *_: None):  # a plugin that looks must see every token
        learner.network(batch := learner.network.collate(task.train))
    assert rows[2] == batch.inputs["input_ids"].numel()


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_vits_last_block_ends_at_the_class_token(tmp_path, recomputed, monkeypatch):
    model = tiny.load(tmp_path, "vit")
    learner, task = tiny.learner_for(model), tiny.task_for(model)
    learner.add_task(task)
    learner.network.train().set_gradient_checkpointing(recomputed)
    last, tokens = learner.network.backbone.layers[-1].mlp, []
    forward, batch = last.forward, learner.network.collate(task.train)
    monkeypatch.setattr(last, "forward", lambda x: tokens.append(x.shape[1]) or forward(x))
    short = loss_and_gradient(learner, batch)
    with last.register_forward_hook(lambda *_: None):
        plain = loss_and_gradient(learner, batch)
    torch.testing.assert_close(short, plain)
    assert tokens == ([1, 1, 5, 5] if recomputed else [1, 5])


@pytest.mark.parametrize(
    ("family", "kind"),
    [("gpt2", "text-generation"), ("llama", "multiple-choice"), ("masked bert", "language-modeling")],
)
def test_filling_the_target_tokens_up_changes_nothing(tmp_path, family, kind):
    model = tiny.load(tmp_path, family)
    learner, task = tiny.learner_for(model), tiny.task_for(model, kind=kind, label_smoothing=0.1)
    learner.add_task(task)
    filled, plain = (learner.network.collate(task.train, bucketed=bucketed) for bucketed in (True, False))
    assert len(plain.inputs["reads"]) < len(filled.inputs["reads"]) == 64
    torch.testing.assert_close(loss_and_gradient(learner, filled), loss_and_gradient(learner, plain))


def test_quick_dropout_drops_at_its_rate_and_follows_torchs_seed():
    def drawn(seed):
        torch.manual_seed(seed)
        with cpu_dropout.FastDropout():
            return torch.nn.Dropout(0.1)(torch.ones(999, 1001))

    mask = drawn(0)
    assert mask.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    assert ((mask == 0).float().mean(), mask.mean()) == pytest.approx((0.1, 1), abs=1e-3)
    for other in (mask.roll(1), mask.roll(4), drawn(1)):
        assert ((mask == 0) & (other == 0)).float().mean() == pytest.approx(0.01, abs=5e-4)
    assert torch.equal(drawn(0), mask)


def test_attention_with_quick_dropout_is_torchs_under_the_same_mask():
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, 3, 5, 4, requires_grad=True) for _ in range(3))
    bias = block_mask(torch.tensor([[1, 1, 2, 2, 0], [3, 3, 3, 3, 3]]), torch.float32)
    torch.manual_seed(1)
    kept = torch.ops.clforget.dropout_mask([2, 3, 5, 5], 0.25) > 0
    attention = torch.nn.functional.scaled_dot_product_attention
    plain = (attention(query, key, torch.eye(5).expand(2, 3, 5, 5), bias) * kept / 0.75) @ value
    torch.manual_seed(1)
    with cpu_dropout.FastDropout():
        quick = attention(query, key, value, attn_mask=bias, dropout_p=0.25)
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.square().sum(), [query, key, value])] for y in (quick, plain))
    )


def test_a_recomputed_layer_gets_the_same_quick_masks(bert, monkeypatch):
    ends = []
    for narrowest, recomputed in [(1, True), (1, False), (99, False)]:
        monkeypatch.setattr(cpu_dropout, "NARROWEST", narrowest)
        learner = tiny.learner_for(bert, "coai+scl")
        learner.learn(tiny.task_for(bert, gradient_checkpointing=recomputed, optimizer="sgd"))
        ends.append(tiny.joined(learner.run.trainable()))
    torch.testing.assert_close(ends[0], ends[1])
    assert not torch.allclose(ends[1], ends[2])


@pytest.fixture
def rows_read(monkeypatch):
    counts, read = [], TokenModel.run_backbone

    def counted(model, backbone, inputs, heads=()):
        counts.append(len(inputs["summaries"]))
        return read(model, backbone, inputs, heads)

    monkeypatch.setattr(TokenModel, "run_backbone", counted)
    return counts


@pytest.mark.parametrize("text", ["frozen", "frozen+replay+r3f"])
def test_frozen_features_are_computed_once(bert, rows_read, text):
    ends = []
    for fixed in (False, True):
        learner, tasks = tiny.learner_for(bert, text), [tiny.task_for(bert, name, epochs=3) for name in "ab"]
        rows_read.clear()
        for task in tasks:
            task.fixed_inputs = fixed
            learner.learn(task)
            answers = inference.logits(learner, tasks[0], tasks[0].test)
        ends.append((answers, tiny.weights_of(learner)))
    torch.testing.assert_close(*ends, atol=1e-4, rtol=1e-4)
    assert text != "frozen" or sum(rows_read) == 24


def test_kept_features_go_when_a_weight_changes(bert):
    learner, task = tiny.learner_for(bert, "frozen"), replace(tiny.task_for(bert), fixed_inputs=True)
    examples = [replace(example, task=task) for example in task.test]
    before = inference.representations(learner, task, examples)
    learner.network.backbone.embeddings.LayerNorm.weight.data.neg_()
    assert not torch.allclose(inference.representations(learner, task, examples), before)


def test_texts_are_tokenised_and_the_untouched_model_is_scored_once_for_a_whole_study(scenario, monkeypatch):
    tokenised, bare, tokenise, start = [], [], TokenModel._tokenized, Network.forward

    def counted(model, texts, task, **options):
        tokenised.append(len(texts))
        return tokenise(model, texts, task, **options)

    monkeypatch.setattr(TokenModel, "_tokenized", counted)
    monkeypatch.setattr(Network, "forward", lambda net, b: bare.append(len(b) * (not net.heads)) or start(net, b))
    scenario["orders"] = {"on": ["first", "second"], "back": ["second", "first"]}
    assert len(clforget.run(scenario, strategies=["naive", "vefa"], train={"epochs": 1}).runs) == 4
    assert (sum(tokenised), sum(bare)) == (3 * 36, 36)


@pytest.mark.parametrize("weighted", [True, False])
def test_a_penalty_in_pieces_is_autograds(monkeypatch, weighted):
    monkeypatch.setattr(penalty, "PIECE", 8)
    torch.manual_seed(0)
    weights = [torch.randn(shape).requires_grad_() for shape in [(), (21,), (7, 3), (2, 5, 4), (12, 2)]]
    anchors, importances = [torch.randn_like(w) for w in weights], [torch.rand_like(w) ** weighted for w in weights]
    if weighted:  # a table that has few rows of any importance, and gains one after it was first looked at
        importances[-1][2:] = 0
        weights[-1].grad = torch.zeros_like(weights[-1])
        penalty.pull_towards(weights[-1:], anchors[-1:], importances[-1:], 3)
        importances[-1][7, 1] = 2
    distance = sum((f * (w - a) ** 2).sum() for w, a, f in zip(weights, anchors, importances, strict=True))
    expected = [1 + gradient for gradient in torch.autograd.grad(3 / 2 * distance, weights)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    found = penalty.pull_towards(weights, anchors, importances if weighted else None, 3)
    torch.testing.assert_close((found, [weight.grad for weight in weights]), (distance, expected))
    torch.testing.assert_close(penalty.total_norm(weights), torch.nn.utils.get_total_norm(weights))


def test_one_switch_turns_every_patch_off(tmp_path, monkeypatch):
    def patches(folder):
        model = tiny.load(folder, "gpt2")
        learner, task = tiny.learner_for(model), tiny.task_for(model, kind="text-generation")
        learner.add_task(task)
        mlp, rows = learner.network.backbone.transformer.h[-1].mlp, []
        forward, batch = mlp.c_proj.forward, learner.network.collate(task.train)
        monkeypatch.setattr(mlp.c_proj, "forward", lambda x: rows.append(x.shape[:2].numel()) or forward(x))
        loss = learner.network(batch).loss
        with sdpa_backend.without_cudnn(), cpu_matmul.fast_matmul(tiny.CPU):
            return loss, [
                isinstance(mlp.act, torch.nn.GELU),
                rows[0] < batch.inputs["input_ids"].numel(),
                cpu_dropout.is_worth_it(torch.nn.Dropout(0.1), 1024),
                not torch.backends.cuda.cudnn_sdp_enabled(),
                cpu_matmul._wanted.get(),
            ]

    monkeypatch.setattr(cpu_matmul, "suits_this_cpu", lambda: True)
    fast, on = patches(tmp_path / "on")
    monkeypatch.setenv("CLFORGET_NO_PATCHES", "1")
    plain, off = patches(tmp_path / "off")
    assert (on, off) == ([True] * 5, [False] * 5)
    torch.testing.assert_close(fast, plain)
