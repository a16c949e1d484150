"""What is decided for a GPU in Python, and so can be checked without one."""

import pytest
import tiny
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from clforget.errors import cause_of
from clforget.training import cuda_graphs


def test_graphs_that_live_together_have_a_stream_each_and_later_ones_use_them_again(monkeypatch):
    made = []
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: made.append(None) or len(made))
    device = torch.device("cuda:99")
    training = cuda_graphs.CudaGraphs(device)
    scoring = [cuda_graphs.CudaGraphs(device)._side for _ in range(3)]
    assert (training._side, scoring) == (1, [2, 2, 2])


@pytest.fixture
def cudnn_allowed(monkeypatch):
    """Grows with each attention, by whether torch could have given it to cuDNN."""
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def noted(*arguments, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted)
    return seen


@pytest.mark.parametrize("recomputed", [False, True])
def test_attention_keeps_away_from_cudnn_inside_our_passes_alone(tmp_path, cudnn_allowed, recomputed):
    model = tiny.load(tmp_path, "gpt2")
    task = tiny.task_for(model, count=4, kind="text-generation", gradient_checkpointing=recomputed)
    cudnn_allowed.clear()
    tiny.learner_for(model, "nullspace").learn(task)
    assert set(cudnn_allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_callers_own_choice_of_kernels_stands(bert):
    with (
        sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]),
        tiny.learner_for(bert).network.autocast(),
    ):
        assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_full_gpu_is_told_of_the_graphs_memory():
    assert "train.cuda_graphs=false" in cause_of(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"))
    assert "cuda_graphs" not in cause_of(MemoryError())
