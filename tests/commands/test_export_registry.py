"""The model in MLflow's registry answers as it was scored, and nothing that is shared names a local folder."""

import base64
from pathlib import Path

import mlflow
import pandas
import pytest
import tiny
from exports import TRAIN, image_task, predictions, text_model, text_task

import clforget
from clforget import UserError


def served(model, task, name, **options):
    results = clforget.run(
        {"model": model, "train": TRAIN | {"epochs": 3}, "tasks": [task]}, strategies="lora(lr=0.05)"
    )
    clforget.export(results, to="model", register=name, **options)
    assert mlflow.MlflowClient().get_model_version(name, "1").run_id == results.runs[0].mlflow_run_id
    return mlflow.pyfunc.load_model(f"models:/{name}/1"), predictions(results, task["name"])


def test_long_pairs_are_cut_as_they_were_scored_and_no_file_names_a_local_folder(tmp_path):
    task, rows = text_task("pair", "abc", input=["text", "other"])
    model, scored = served(text_model("bert"), task, "pairs", adapter=True)
    assert len(set(scored)) > 1
    assert list(model.predict(pandas.DataFrame(rows, columns=["text", "text_pair"]))["label"]) == scored
    assert model.predict(["w1 " * 200]).equals(model.predict(["w1 " * 10]))
    assert mlflow.transformers.load_model("models:/pairs/1")("w1 w2")[0]["label"] == model.predict("w1 w2")["label"][0]
    registered = Path(mlflow.artifacts.download_artifacts("models:/pairs/1", dst_path="fetched"))
    files = [file for folder in (Path("model"), registered) for file in folder.rglob("*") if file.is_file()]
    named = [file for file in files if str(tmp_path.parent).encode() in file.read_bytes() and file.suffix != ".pyc"]
    assert len(files) > 10 and not named


def test_images_are_read_as_they_were_scored():
    task, files = image_task(transform="invert")
    model, scored = served(tiny.save_image_model(Path("base").resolve(), "vit"), task, "pictures")
    assert list(model.predict([base64.b64encode(file.read_bytes()).decode() for file in files])["label"]) == scored


def test_a_chat_model_is_prompted_as_it_was_scored():
    task, rows = text_task("reply", ["yes", "no"], kind="text-generation", generate={"max_new_tokens": 3})
    model, scored = served(text_model("llama"), task, "replies")
    assert model.predict([text for text, _ in rows]) == scored


def test_a_name_that_the_registry_refuses_leaves_the_earlier_export(scenario):
    results = clforget.run(scenario, strategies="frozen")
    before = (clforget.export(results, task="first", to="model") / "config.json").read_text()
    with pytest.raises(UserError, match="registry"):
        clforget.export(results, to="model", overwrite=True, register="a/b:c")
    assert Path("model/config.json").read_text() == before


def test_a_version_has_its_description_scores_and_data_sets_and_its_number_is_printed(scenario, cli, tmp_path):
    (run,) = clforget.run(scenario, strategies="frozen", out="out").runs
    assert clforget.export("out", to="one", register="described").version == 1
    assert (
        "as version 2: models:/described/2"
        in cli("export", "out", "--to", "two", "--after", "first", "--register", "described").out
    )
    last, early = (mlflow.MlflowClient().get_model_version("described", number) for number in "12")
    assert "by the strategy frozen with seed 0" in last.description
    assert float(last.tags["score/second/accuracy"]) == pytest.approx(run.scores["second"][2], abs=1e-5)
    assert float(early.tags["score/first/accuracy"]) == pytest.approx(run.scores["first"][1], abs=1e-5)
    assert "dataset/second" not in early.tags
    assert last.tags["dataset/first"].endswith(".csv") and str(tmp_path) not in str(last.tags)
