import pytest
import tiny
import torch
from exports import text_task

import clforget
from clforget.evaluation.scoring import predict
from clforget.utils.device import pick_device

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("family", ["bert", "dinov2"])
@pytest.mark.parametrize("text", ["naive", "joint", "lora+ewc", "vefa+coai"])
def test_a_gpu_follows_the_cpus_losses(tmp_path, family, text):
    model = tiny.load(tmp_path, family, **(tiny.NO_DROPOUT if family == "bert" else {}))
    device = pick_device("auto")
    assert device.type == "cuda"
    losses = []
    for place in (tiny.CPU, device):
        learner = tiny.learner_for(model, text, device=place)
        records = [learner.learn(tiny.task_for(model, name, lr=1e-4)) for name in "ab"]
        losses.append([terms["task"] for record in records for terms in record.losses])
    assert losses[1] == pytest.approx(losses[0], abs=0.1)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt2", "text-generation"),
        ("t5", "text-generation"),
        ("llama", "multiple-choice"),
        ("clip", "zero-shot-classification"),
    ],
)
def test_the_models_own_head_learns_and_is_scored_on_cuda(tmp_path, family, kind):
    model = tiny.load(tmp_path, family)
    task = tiny.task_for(model, kind=kind, epochs=8, lr=1e-3)
    learner = tiny.learner_for(model, "ewc+coai", device=torch.device("cuda"))
    losses = [terms["task"] for terms in learner.learn(task).losses]
    assert sum(losses[-3:]) < sum(losses[:3])
    assert len(predict(learner, task, task.test, probe=False)[task.forms[0]]) == len(task.test)


@pytest.mark.parametrize(
    "model", [{}, {"precision": "fp16"}, {"precision": "fp32"}, {"dtype": "bfloat16"}, {"quantize": "4bit"}], ids=str
)
def test_a_command_on_a_checkpoint_learns_and_exports(tmp_path, model):
    base = tiny.save_generative_model(
        tmp_path / "base", "llama", hidden_size=512, intermediate_size=2048, initializer_range=0.02
    )
    tasks = [text_task(name, ["yes", "no"], kind="text-generation", metrics=["perplexity"])[0] for name in "ab"]
    scenario = {
        "model": {"id": base, **model},
        "train": {"epochs": 4, "batch_size": 4},
        "tasks": tasks,
        "strategies": ["lora+ewc"],
    }
    results = clforget.run(scenario)
    (run,) = results.runs
    assert run.device == "cuda"
    assert run.scores["b"][-1] < run.scores["b"][0]
    assert (clforget.export(results, to="model") / "model.safetensors").exists()


def test_a_model_that_is_built_from_a_configuration_learns():
    results = clforget.run(tiny.blobs(), model=tiny.mlp(), strategies="replay", train={"epochs": 8, "lr": 0.02})
    assert (results.runs[0].device, results.runs[0].metrics["average"] > 0.8) == ("cuda", True)
