"""ranpac and nullspace, which solve for something after each task."""

import math

import numpy as np
import pytest
import tiny
import torch
from sklearn.linear_model import Ridge

from clforget import Classification, Strategy, UserError, hookimpl
from clforget.evaluation import inference
from clforget_plugins import _moments


def random_features(learner, task):
    projection = learner.run.head(task).body[0].weight
    return (inference.representations(learner, task, task.train) @ projection.T).relu().double().numpy()


def test_ranpacs_head_is_the_ridge_of_all_tasks_at_once_on_features_fixed_by_the_first(bert):
    learner = tiny.learner_for(bert, "ranpac(features=40)")
    tasks = [tiny.task_for(bert, n, head="shared", labels=tuple(n), count=20, seed=len(n)) for n in ("xy", "yzw")]
    learner.learn(tasks[0])
    backbone = {name: weight for name, weight in learner.changed_weights().items() if name.startswith("backbone.")}
    backbone = {name: weight.clone() for name, weight in backbone.items()}
    assert learner.learn(tasks[1]).examples_seen == 0 < len(backbone)
    torch.testing.assert_close({name: learner.changed_weights()[name] for name in backbone}, backbone, atol=0, rtol=0)

    H = np.concatenate([random_features(learner, task) for task in tasks])
    Y = np.array([[example.target == label for label in "xyzw"] for task in tasks for example in task.train])
    ridge = Ridge(learner.state_dict()["ranpac"]["shared"]["penalty"], fit_intercept=False).fit(H, Y.astype(float))
    found = torch.cat([inference.logits(learner, task, task.train) for task in tasks])
    np.testing.assert_allclose(found, ridge.predict(H), atol=1e-3)


def test_ranpac_fits_numbers_and_takes_a_larger_penalty_for_noise(bert):
    penalties = []
    for noise in (0, 1):
        learner, task = (
            tiny.learner_for(bert, "frozen+ranpac(features=30)"),
            tiny.task_for(bert, labels=(0.0,), count=80),
        )
        learner.add_task(task)
        H = random_features(learner, task)
        y = np.random.default_rng(0).normal(size=80) if noise else H @ np.random.default_rng(0).normal(size=30)
        task.train = task.examples([example.input for example in task.train], y.tolist(), list(map(str, range(80))))
        learner.learn(task)
        penalties.append(learner.state_dict()["ranpac"]["a"]["penalty"])
        expected = Ridge(penalties[-1], fit_intercept=False).fit(H, y).predict(H)
        np.testing.assert_allclose(inference.logits(learner, task, task.train)[:, 0], expected, atol=1e-3)
    assert penalties[1] > 100 * penalties[0]


def test_ranpac_refuses_a_kind_without_a_new_head(tmp_path):
    model = tiny.load(tmp_path, "gpt2")
    with pytest.raises(UserError, match="the model's pre-trained head answers"):
        tiny.learner_for(model, "ranpac").learn(tiny.task_for(model, kind="text-generation"))


def moments(learner, task, path):
    """Of a layer's inputs, and of the gradients at its outputs. One example at a time, so with no padding."""
    rows, outputs, layer = [], [], learner.run.backbone.get_submodule(path)

    def keep(_, x, y):
        rows.append(x[0].detach())
        outputs.append(y.detach().requires_grad_())
        return outputs[-1]

    with layer.register_forward_hook(keep):
        for example in task.train:
            learner.network(learner.network.collate([example])).logits.log_softmax(-1).min().backward(
                inputs=outputs[-1:]
            )
    gradients = [y.grad.flatten(2).mT if layer.convolves else y.grad for y in outputs]
    if layer.convolves:
        geometry = {name: getattr(layer.layer, name) for name in ("kernel_size", "padding", "stride")}
        rows = [torch.nn.functional.unfold(x, **geometry).mT for x in rows]
    vectors = [torch.cat([v[0] for v in batches]).double() for batches in (rows, gradients)]
    return [v.T @ v / v.square().sum(0).mean() for v in vectors]


class LastStep(Strategy):
    name = "last_step"

    path: str

    @hookimpl
    def after_update(self, step):
        layer = step.run.backbone.get_submodule(self.path)
        self.A, self.B, self.W = (weight.detach().double() for weight in (layer.A, layer.B, layer.weight))
        self.W = self.W + layer.as_weight(layer.U @ layer.V).detach()
        self.batch, self.features = step.batch, step.forward(dropout=False).representation.detach()


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("bert", "encoder.layer.1.attention.self.value"),
        ("gpt2", "transformer.h.1.mlp.c_proj"),
        ("t5", "decoder.block.0.layer.1.EncDecAttention.k"),
        ("resnet", "encoder.stages.1.layers.0.layer.0.convolution"),
    ],
)
def test_nullspace_merges_an_update_that_is_projected_by_all_earlier_tasks(tmp_path, monkeypatch, family, path):
    monkeypatch.setattr(Classification, "sample", lambda self, logits: logits.argmin(-1))  # a draw that can be repeated
    model, last, C, G = tiny.load(tmp_path, family), LastStep(path=path), 0, 0
    learner = tiny.learner_for(model, "nullspace(rank=2, damp=3, output_damp=2, lr=0.02)", last)
    for name in "abc":
        task = tiny.task_for(model, name, seed=ord(name))
        learner.learn(task)
        P, Q = (
            torch.linalg.inv(torch.eye(n).double() + M) for n, M in ((last.A.shape[1], 3 * C), (len(last.B), 6 * G))
        )
        update = Q @ last.B @ last.A @ P / math.prod(torch.linalg.svdvals(M).square().mean().sqrt() for M in (P, Q))
        layer = learner.run.backbone.get_submodule(path)
        change = layer.weight.double() + layer.as_weight(layer.delta()) - last.W
        torch.testing.assert_close(change.T if family == "gpt2" else change.flatten(1), update, atol=1e-6, rtol=1e-3)
        torch.testing.assert_close(learner.network(last.batch).representation, last.features, atol=1e-4, rtol=1e-4)
        assert update.abs().max() > 1e-4
        inputs, gradients = moments(learner, task, path)
        C, G = C + inputs, G + gradients


@pytest.mark.parametrize(("directions", "most_error"), [(5, 1e-2), (60, 0.2)])
def test_a_sketch_damps_as_the_whole_moments_do(directions, most_error):
    """Exactly, where the vectors span fewer directions than it keeps."""
    generator = torch.Generator().manual_seed(0)
    axes = torch.randn(directions, 60, generator=generator) * 0.7 ** torch.arange(directions)[:, None]
    sketched, whole = {}, {}
    for _ in range(2):
        batches = [torch.randn(40, directions, generator=generator) @ axes for _ in range(3)]
        _moments.add_moments(sketched, {"C": sum(_moments.moments(batch, 16) for batch in batches)})
        _moments.add_moments(whole, {"C": sum(_moments.moments(batch, None) for batch in batches)})
    assert sketched["C"].shape == (60, 17)
    expected = torch.linalg.inv(torch.eye(60) + 30 * whole["C"])
    expected /= torch.linalg.svdvals(expected).square().mean().sqrt()
    assert (_moments.damper(sketched["C"], 30)(torch.eye(60)) - expected).norm() < most_error * expected.norm()


def test_nullspace_keeps_one_matrix_for_each_distinct_input_one_for_each_output_and_no_example(bert):
    record = tiny.learner_for(bert, "nullspace").learn(tiny.task_for(bert))
    assert record.state_bytes == 2 * (3 * 16**2 + 32**2 + 5 * 16**2 + 32**2) * 4


def test_damping_lowers_the_damage_to_an_earlier_task(steady_bert):
    moved = []
    for damp in (0, 1000):
        learner = tiny.learner_for(steady_bert, f"nullspace(damp={damp}, lr=0.01)")
        learner.learn(first := tiny.task_for(steady_bert, "a", labels=("x",), count=2))
        before = inference.representations(learner, first, first.train)
        learner.learn(tiny.task_for(steady_bert, "b", labels=tuple("pqrst"), count=20, epochs=2))
        moved.append((inference.representations(learner, first, first.train) - before).norm())
    assert moved[1] < moved[0] / 3


def test_damping_the_outputs_too_moves_an_earlier_tasks_answers_less(steady_bert):
    moved = []
    for output_damp in (0, 100):
        learner = tiny.learner_for(steady_bert, f"nullspace(output_damp={output_damp}, lr=0.003)")
        learner.learn(first := tiny.task_for(steady_bert, "a", labels=("x", "y"), count=24))
        before = inference.logits(learner, first, first.train).diff()
        learner.learn(tiny.task_for(steady_bert, "b", labels=tuple("pqrst"), count=20))
        moved.append((inference.logits(learner, first, first.train).diff() - before).norm())
    assert moved[1] < moved[0] / 2


@pytest.mark.parametrize(("family", "kept"), [("bert", {"C"}), ("masked bert", {"C", "G"})])
def test_general_text_protects_inputs_and_where_the_model_can_answer_it_outputs(tmp_path, family, kept):
    model = tiny.load(tmp_path, family)
    general = tiny.task_for(model, "general", kind="language-modeling")
    learner = tiny.learner_for(model, "nullspace(protect='general')", references=[general])
    learner.add_task(tiny.task_for(model))
    learner.before_task()
    assert learner.state_dict()["nullspace"].keys() == kept


@pytest.mark.parametrize("head", ["own", "shared"])
def test_the_refit_lowers_the_loss_through_a_tasks_own_output_layer_alone(bert, head):
    ends, losses = [], []
    for refit in (0, 100):
        learner, task = tiny.learner_for(bert, f"nullspace(refit={refit})"), tiny.task_for(bert, head=head)
        task.has_task_id = head == "own"
        learner.learn(task)
        ends.append(tiny.weights_of(learner))
        losses.append(learner.network(learner.network.collate(task.train)).loss)
    changed = {name for name in ends[0] if not torch.equal(ends[0][name], ends[1][name])}
    assert changed == ({"heads.own.blocks.0.weight", "heads.own.blocks.0.bias"} if head == "own" else set())
    assert (losses[1] < losses[0]) == (head == "own")
