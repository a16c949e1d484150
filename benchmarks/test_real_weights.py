"""Short runs on real weights, which hold the README's claims. The margins allow for another CPU's rounding."""

from functools import partial
from pathlib import Path

import demo
import pytest
import torch
from huggingface_hub import hf_hub_download
from record import Record

import clforget


@pytest.fixture(autouse=True)
def _own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    torch.set_num_threads(1)


def fetched(model: str) -> str:
    try:
        hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{model} cannot be fetched: {error}")
    return model


def test_the_demo_has_its_recorded_scores() -> None:
    recorded = Record("demo", measures=False)("seed 0", partial(demo.measure, 0))
    fetched(recorded["model"])
    before = {run["strategy"]: run["metrics"] for run in recorded["runs"]}
    naive, vefa = (run.metrics for run in clforget.run("quickstart", strategies=["naive", "vefa"], quiet=True).runs)
    for name in ("average", "forgetting"):
        assert vefa[name] == pytest.approx(before["vefa"][name], abs=0.05)
    # Training all weights magnifies rounding, so plain fine-tuning is held only to forgetting far more.
    assert (naive["forgetting"] or 0) > 2 * before["vefa"]["forgetting"]


def test_the_tutorial_keeps_january_only_with_a_strategy() -> None:
    clforget.new_data()
    tasks = [{"name": month, "data": {"train": f"{month}.csv"}} for month in ("january", "february")]
    scenario = {"model": fetched("sentence-transformers/all-MiniLM-L6-v2"), "heads": "shared", "tasks": tasks}
    runs = clforget.run(scenario, strategies=["naive", "replay", "analytic"], quiet=True).runs
    assert [run.scores["january"][-1] for run in runs] == pytest.approx([0, 1, 1], abs=0.1)
    assert [run.scores["february"][-1] for run in runs] == pytest.approx([1, 1, 1], abs=0.1)
