"""What can be shown of a GPU without one. The contract tries every strategy on `meta`, and these try the models."""

import logging
from pathlib import Path

import pytest
import tiny
import torch

from clforget import UserError
from clforget.evaluation import inference
from clforget.testing.other_device import META, LikeAGpu
from clforget.utils import device


@pytest.mark.parametrize(
    ("family", "kind", "text", "long"),
    [
        ("bert", "text-classification", "lora+lwf", True),
        ("masked bert", "language-modeling", "vefa", False),
        ("llama", "text-generation", "lora+ewc(samples=2)", True),
        ("gpt2", "multiple-choice", "nullspace(samples=2, statistics_rank=4)", True),
        ("t5", "text-generation", "coai", False),
        ("resnet", "image-classification", "replay", False),
        ("clip", "zero-shot-classification", "lora", False),
    ],
)
def test_no_tensor_is_left_on_the_cpu(tmp_path, monkeypatch, family, kind, text, long):
    model = tiny.load(tmp_path, family)
    if long:
        monkeypatch.setattr("clforget.models.text.packing.LONG_TEXT", 2)
        monkeypatch.setattr("clforget.models.chunked_logits.CHUNK", 2000)
    tasks = [tiny.task_for(model, name, kind=kind, count=3) for name in "ab"]
    with LikeAGpu():
        learner = tiny.learner_for(model, text, device=META)
        assert [len(learner.learn(task).losses) for task in tasks] == [1, 1]
        assert len(inference.log_likelihoods(learner, tasks[0], tasks[0].test)) == 3
    assert {weight.device for weight in learner.network.parameters()} == {META}


@pytest.fixture
def idle_gpu(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 535.104'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "_idle_gpu", device._idle_gpu.__wrapped__)


@pytest.mark.usefixtures("idle_gpu")
def test_a_gpu_that_torch_cannot_use_is_named(caplog, monkeypatch):
    with pytest.raises(UserError, match=r"Tesla T4, with driver 535.104, cannot be used: torch .* is built"):
        device.pick_device("cuda")
    assert device.pick_device("auto").type == "cpu"
    assert [(record.levelno, "Tesla T4" in record.message) for record in caplog.records] == [(logging.WARNING, True)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (device.pick_device("auto").type, len(caplog.records)) == ("cpu", 1)


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "cpu"), ((7, 5), "cuda"), ((13, 0), "cuda")])
def test_a_gpu_that_is_older_than_torchs_kernels_is_not_used(monkeypatch, capability, expected):
    answers = {"is_available": True, "device_count": 1, "get_arch_list": ["sm_75", "sm_90a", "compute_120"]}
    for name, answer in (answers | {"get_device_capability": capability, "get_device_name": "V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert device.pick_device("auto").type == expected
