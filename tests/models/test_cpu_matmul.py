"""Matrix products by oneDNN, against torch's own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

from clforget.evaluation import inference
from clforget.models.fast import cpu_matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def taken(monkeypatch):
    """The products that oneDNN made. It is offered all sizes, on any CPU."""
    shapes, product = [], cpu_matmul._product
    monkeypatch.setattr(cpu_matmul, "suits_this_cpu", lambda: True)
    monkeypatch.setattr(cpu_matmul, "SMALLEST", 1)
    monkeypatch.setattr(cpu_matmul, "_product", lambda x, *others: shapes.append(x.shape) or product(x, *others))
    torch.manual_seed(0)
    return shapes


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 4), (5, 1, 3), (6, 7, 1), (33, 130, 70)])
def test_any_layout_gives_the_product_in_full_precision(taken, shape):
    def layouts(rows, columns):
        whole = torch.randn(rows + 1, 2 * columns)
        dense = [torch.randn(rows + 1, columns)[1:], torch.randn(columns, rows).T]
        return [*dense, whole[1:, ::2], whole[1:, :columns], whole[:1, :columns].expand(rows, -1)]

    rows, inner, columns = shape
    biases = [torch.randn(2 * columns)[::2], torch.randn(1), torch.randn(()), torch.randn(rows, columns)]
    with cpu_matmul.fast_matmul(tiny.CPU):
        for left in layouts(rows, inner):
            for right in layouts(inner, columns):
                exact = left.double() @ right.double()
                found = [left @ right, *(torch.addmm(bias, left, right) for bias in biases)]
                found.append(torch.addmm(biases[0], left, right, beta=2, alpha=3) / 3)
                expected = [exact, *(exact + bias for bias in biases), exact + biases[0] * 2 / 3]
                torch.testing.assert_close(found, expected, check_dtype=False, atol=3e-5, rtol=1e-5)
    assert len(taken) >= 4


def test_what_torch_refuses_or_answers_specially_stays_so(taken):
    x = torch.ones(2, 3)
    with cpu_matmul.fast_matmul(tiny.CPU):
        for right in (torch.ones(4, 2), torch.ones(3), torch.ones(3, 2).double()):
            with pytest.raises(RuntimeError):
                torch.mm(x, right)
        assert torch.equal(x[:, :0] @ x.T[:0], torch.zeros(2, 2))
        assert not taken
        assert (x * torch.tensor([[torch.inf], [torch.nan]]) @ x.T).isnan().tolist() == [[False] * 2, [True] * 2]
    assert taken


def test_a_plugin_can_still_differentiate_in_every_way(taken):
    layer, x = torch.nn.Linear(6, 5), torch.randn(4, 6, requires_grad=True)

    def derivatives():
        (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), list(layer.parameters()))
        return second, torch.func.vmap(torch.func.grad(lambda row: layer(row).tanh().sum()))(x)

    plain = derivatives()
    with cpu_matmul.fast_matmul(tiny.CPU):
        torch.testing.assert_close(derivatives(), plain)
    assert taken


def test_the_rest_of_the_program_keeps_torchs_own(taken, monkeypatch):
    x = torch.ones(2, 2)
    with cpu_matmul.fast_matmul(tiny.CPU), ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(torch.mm, x, x).result()
    torch.mm(x, x)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with cpu_matmul.fast_matmul(tiny.CPU):
        torch.mm(x, x)
    assert not taken


def test_torchs_kernels_are_put_back(taken):
    before = torch._C._dispatch_dump("aten::mm")
    with cpu_matmul.fast_matmul(tiny.CPU):
        with cpu_matmul.fast_matmul(tiny.CPU):
            pass
        assert torch._C._dispatch_dump("aten::mm") != before
    assert torch._C._dispatch_dump("aten::mm") == before


@pytest.mark.parametrize(("family", "kind"), [("bert", None), ("gpt2", "text-generation"), ("dinov2", None)])
def test_training_the_fisher_and_scoring_are_the_plain_ones(tmp_path, taken, monkeypatch, family, kind):
    model, ends, counts = tiny.load(tmp_path, family), [], []
    for enabled in (False, True):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        learner = tiny.learner_for(model, "ewc(strength=1, fisher='empirical')")
        for name in "ab":
            learner.learn(task := tiny.task_for(model, name, kind=kind, optimizer="sgd"))
        counts.append(len(taken))
        scores = (
            inference.log_likelihoods(learner, task, task.test) if kind else inference.logits(learner, task, task.test)
        )
        counts.append(len(taken))
        ends.append((scores, tiny.weights_of(learner), learner.state_dict()))
    torch.testing.assert_close(*ends, atol=1e-4, rtol=1e-4)
    assert 0 == counts[1] < counts[2] < counts[3]
