"""The shortcuts for long texts and large vocabularies, against the plain computation."""

import pytest
import tiny
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clforget import Strategy, hookimpl
from clforget.evaluation import inference
from clforget.models import chunked_logits
from clforget.models.fast.segment_attention import SegmentMask
from clforget.models.text import packing

on_each_device = pytest.mark.parametrize("device", tiny.DEVICES)


class Shapes(TorchDispatchMode):
    """Of the tensors that take memory."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen |= {
            tuple(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor) and not function.is_view
        }
        return result


def assert_same_update(found, expected, device):
    share = 1e-4 if device == "cpu" else 0.1
    assert found[0] == pytest.approx(expected[0], rel=share, abs=share / 100)
    tiny.assert_near(found[1], expected[1], share)


@on_each_device
@pytest.mark.parametrize("settings", [{}, {"packing": False}, {"gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "qwen3", "opt"])
def test_long_texts_give_the_gradients_of_a_dense_mask(tmp_path, monkeypatch, family, settings, device):
    quiet = {"bert": tiny.NO_DROPOUT, "opt": {"dropout": 0.0, "word_embed_proj_dim": 16, "ffn_dim": 32}}
    model = tiny.load(tmp_path, family, **quiet.get(family, {"num_key_value_heads": 1} if family == "llama" else {}))
    task = tiny.task_for(model, kind=None if family == "bert" else "text-generation", max_length=64, **settings)
    expected = tiny.first_gradients(model, task, device=device)
    monkeypatch.setattr(packing, "LONG_TEXT", 2)
    assert_same_update(tiny.first_gradients(model, task, device=device), expected, device)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("pack", [True, False])
def test_no_tensor_is_as_large_as_the_square_of_a_long_row(tmp_path, monkeypatch, count, pack):
    model, squares = tiny.load(tmp_path, "llama"), []
    task = tiny.task_for(model, kind="text-generation", count=count, max_length=64, packing=pack)
    for long_text in (256, 2):
        monkeypatch.setattr(packing, "LONG_TEXT", long_text)
        with Shapes() as shapes:
            tiny.learner_for(model, "lora").learn(task)
        squares.append({shape for shape in shapes.seen if len(shape) == 4 and shape[-1] == shape[-2] > 16})
    assert squares[0] or (count == 1 and not pack)
    assert not squares[1]


@on_each_device
@pytest.mark.parametrize("causal", [True, False])
def test_a_segment_mask_is_the_block_mask_in_any_use(causal, device):
    lengths, dtype = [3, 1, 6], torch.float32 if device == "cpu" else torch.float16
    segments = torch.repeat_interleave(torch.tensor(lengths))[None].to(device) + 1
    mask, dense = (
        SegmentMask.of(segments, lengths, dtype, causal=causal),
        packing.block_mask(segments, dtype, causal=causal),
    )
    parts = torch.randn(3, 1, 2, 10, 32, generator=torch.Generator().manual_seed(0)).to(device, dtype).unbind()
    found = functional.scaled_dot_product_attention(*parts, attn_mask=mask, scale=0.3)
    tiny.assert_near(found, functional.scaled_dot_product_attention(*parts, attn_mask=dense, scale=0.3), 1e-2)
    assert torch.equal(mask[:, :, :, :4] + 0, dense[:, :, :, :4])


def test_attention_dropout_lets_no_text_see_another(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "LONG_TEXT", 2)
    model = tiny.load(tmp_path, "llama", hidden_size=64, attention_dropout=0.5)
    learner, task = tiny.learner_for(model), tiny.task_for(model, kind="text-generation", max_length=64)
    learner.add_task(task)
    network, embedded = learner.network.train(), []
    network.backbone.model.embed_tokens.register_forward_hook(lambda *call: embedded.append(call[-1]))
    batch = network.collate(task.train[:3])
    (gradient,) = torch.autograd.grad(network(batch).losses[1], embedded)
    assert torch.equal(gradient.abs().sum(-1) > 0, batch.inputs["segments"] == 2)


@on_each_device
@pytest.mark.parametrize(
    ("family", "kind", "text", "settings"),
    [
        ("llama", "text-generation", "lora", {}),
        ("llama", "text-generation", "naive", {"label_smoothing": 0.1}),
        ("llama", "multiple-choice", "lora", {}),
        ("gpt2", "text-generation", "vefa+lwf", {}),
        ("gpt2", "language-modeling", "lwf", {}),
        ("gpt2", "text-generation", "r3f", {}),
        ("t5", "text-generation", "lora+ewc(fisher='empirical')", {}),
        ("masked bert", "language-modeling", "mas", {}),
    ],
)
def test_chunks_of_logits_give_the_same_loss_kl_and_gradients(
    tmp_path, monkeypatch, family, kind, text, settings, device
):
    model = tiny.load(tmp_path, family)
    first, second = (
        tiny.task_for(model, name, kind=kind, seed=ord(name), optimizer="sgd", **settings) for name in "ab"
    )
    expected = tiny.first_gradients(model, second, text, device=device, tasks_before=[first])
    vocabulary = model.backbone.config.vocab_size
    monkeypatch.setattr(chunked_logits, "CHUNK", 2 * vocabulary)
    monkeypatch.setattr(chunked_logits, "TRAINED_HEAD_FACTOR", 1)
    with Shapes() as shapes:
        found = tiny.first_gradients(model, second, text, device=device, tasks_before=[first])
    assert_same_update(found, expected, device)
    assert max(shape[-2] for shape in shapes.seen if shape[1:] and shape[-1] == vocabulary and shape[-2] != 16) == 2


@pytest.mark.parametrize(
    ("family", "own", "chunks"),
    [("gemma2", {"final_logit_softcapping": 0.5}, True), ("granite", {"logits_scaling": 3.0}, False)],
)
def test_a_head_that_is_not_linear_is_followed_or_left_whole(tmp_path, monkeypatch, family, own, chunks):
    model = tiny.CausalModel.load(tiny.save_generative_model(tmp_path, family, head_dim=8, sliding_window=64, **own))
    learner, task = tiny.learner_for(model), tiny.task_for(model, kind="text-generation")
    expected = inference.log_likelihoods(learner, task, task.test)
    monkeypatch.setattr(chunked_logits, "CHUNK", 1)
    torch.testing.assert_close(inference.log_likelihoods(learner, task, task.test), expected)
    assert bool(model._linear_head) == chunks


def test_a_hook_that_reads_chunked_logits_without_gradients_leaves_them_theirs(tmp_path, monkeypatch):
    class Reader(Strategy):
        name = "reader"

        @hookimpl
        @torch.no_grad()
        def loss_weights(self, step):
            return step.logits.softmax(1).amax(1)

    model, ends = tiny.load(tmp_path, "llama"), []
    for chunk in (chunked_logits.CHUNK, 1):
        monkeypatch.setattr(chunked_logits, "CHUNK", chunk)
        learner = tiny.learner_for(model, "naive", Reader())
        learner.learn(tiny.task_for(model, kind="text-generation", optimizer="sgd"))
        ends.append(tiny.joined(learner.run.backbone.state_dict()) - tiny.joined(model.backbone.state_dict()))
    tiny.assert_near(ends[1], ends[0], 1e-3)
