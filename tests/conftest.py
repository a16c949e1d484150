import os
import tempfile

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp(prefix="clforget-assets-")
os.environ.pop("CLFORGET_DATA_ROOT", None)

import logging
import shutil
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch
from PIL import Image

from clforget.cli import main
from clforget.utils.process import tune_process

tune_process()
torch.set_num_threads(1)  # tiny models lose more to a second thread than they gain


def pytest_unconfigure():
    shutil.rmtree(os.environ["HF_ASSETS_CACHE"], ignore_errors=True)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One MLflow database for all tests, since making one takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch, store):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)


@pytest.fixture(autouse=True)
def _blank_plot(request, monkeypatch):
    """Drawing takes as long as the rest of a tiny run, so it is left to the tests that are marked `plots`."""

    def blank(results, path):
        Image.new("1", (1, 1)).save(path)
        return path

    if "clforget.runner.run_all" in sys.modules and not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("clforget.runner.run_all.plot_retention", blank)
    if "clforget.reporting.report_page" in sys.modules and not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("clforget.reporting.report_page.plot_retention", blank)


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    return tiny.save_text_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def dinov2_folder(tmp_path_factory):
    return tiny.save_image_model(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="session")
def bert(bert_folder):
    return tiny.load_encoder(bert_folder)


@pytest.fixture(scope="session")
def steady_bert(tmp_path_factory):
    """Without dropout, so that two ways of computing one thing can be compared."""
    return tiny.load(tmp_path_factory.mktemp("steady"), **tiny.NO_DROPOUT)


@pytest.fixture
def scenario(tmp_path, bert_folder):
    """Two small text tasks and a probe, as the keys of a scenario file."""

    def entry(name, labels, seed):
        sizes = {"train": 24, "test": 12}
        rows = {split: tiny.text_rows(size, labels, seed + size) for split, size in sizes.items()}
        return {"name": name, "data": {s: tiny.write_csv(tmp_path / f"{name}-{s}.csv", rows[s]) for s in sizes}}

    return {
        "name": tmp_path.name,
        "model": bert_folder,
        "train": {"epochs": 2, "batch_size": 8, "lr": 3e-3},
        "tasks": [entry("first", ["a", "b"], 1), entry("second", ["c", "d", "e"], 2)],
        "probes": [entry("probe", ["p", "q", "r", "s"], 3)],
    }


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["clforget", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("clforget"), "handlers", [])
        monkeypatch.setattr(logging.getLogger("clforget"), "propagate", True)
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=printed.out, err=printed.err)

    return call
