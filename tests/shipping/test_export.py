"""What is exported is called as its model card says, in plain transformers and PEFT, and set against the scores."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import mlflow
import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image

import clforget
from clforget import UserError
from clforget.registry import Registry
from clforget.retention import inference

TRAIN = {"epochs": 1, "batch_size": 6, "lr": 1e-2, "max_length": 12}
PLUGIN = """
import torch
from clforget import Strategy, hookimpl

class Bent(Strategy):
    name = "bent"
    gain: float = 0.0

    @hookimpl
    def adapt_model(self, run):
        layer = next(iter(run.target_layers().values()))
        layer.register_forward_hook(lambda layer, x, y: y + self.gain * torch.ones_like(y).cumsum(-1))

@hookimpl
def register_strategies(register):
    register(Bent)
"""


@pytest.fixture
def scored_logits(monkeypatch):
    """The latest that each task was scored with."""
    latest, original = {}, inference.logits

    def watched(learner, task, examples):
        latest[task.name] = original(learner, task, examples)
        return latest[task.name]

    monkeypatch.setattr(inference, "logits", watched)
    return latest


def from_card(folder):
    """The names that the card's example leaves behind."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    assert not re.search(r"(import|from) clforget", code)
    Image.new("RGB", (30, 30)).save(folder / "image.png")
    with chdir(folder), torch.no_grad():
        exec(code, names := {})
    return names


def predictions(results, name):
    run = results.runs[0]
    rows = map(json.loads, (results.folder / run.predictions).read_text().splitlines())
    return [row["prediction"] for row in rows if (row["name"], row["after"]) == (name, len(run.order))]


def text_task(name, labels, **keys):
    rows = [(text, text[-12:].strip(), label) for text, label in tiny.text_rows(12, labels, len(name))]
    file = tiny.write_csv(Path(f"{name}.csv").resolve(), rows, ("text", "other", "label"))
    return {"name": name, "data": {"train": file, "test": file}, **keys}, [row[:-1] for row in rows]


def text_model(family):
    save = tiny.save_generative_model if family in ("gpt2", "llama", "t5") else tiny.save_text_model
    folder = Path("base").resolve()
    return tiny.save_masked_model(folder) if family == "masked" else save(folder, family)


@pytest.mark.parametrize(
    ("family", "strategy", "adapter"),
    [
        ("bert", "vefa", "IA3"),
        ("masked", "lora(lr=0.05)+wise_ft", "LORA"),
        ("distilbert", "olora(lr=0.05)", "LORA"),
        ("roberta", "isolated(lr=0.05)", "LORA"),
        ("deberta-v2", "nullspace(rank=2)", "LORA"),
        ("mpnet", "ewc", None),
        ("gpt2", "vefa", "LORA"),
        ("t5", "frozen", "IA3"),
    ],
)
def test_texts_pairs_and_regressions(family, strategy, adapter, scored_logits):
    tasks, rows = zip(
        text_task("single", ["yes", "no", "maybe"]),
        text_task("pair", ["same", "other"], input=["text", "other"]),
        text_task("number", [0.5, 2.0, 3.5], kind="text-regression"),
        strict=True,
    )
    results = clforget.run({"model": text_model(family), "train": TRAIN, "tasks": tasks}, strategies=strategy)
    for task, own in zip(tasks, rows, strict=True):
        for as_adapter in {False, bool(adapter)}:
            folder = clforget.export(
                results.folder, task=task["name"], to=f"{task['name']}{as_adapter}", adapter=as_adapter
            )
            names = from_card(folder)
            texts = [row if task["name"] == "pair" else row[0] for row in own]
            logits = names["model"](
                **names["tokenizer"](texts, padding=True, truncation=True, return_tensors="pt")
            ).logits
            torch.testing.assert_close(logits, scored_logits[task["name"]], atol=1e-4, rtol=1e-4)
            if task["name"] != "number":
                labels = [names["model"].config.id2label[output] for output in logits.argmax(1).tolist()]
                assert labels == predictions(results, task["name"])
            if as_adapter:
                assert json.loads((folder / "adapter_config.json").read_text())["peft_type"] == adapter


@pytest.mark.parametrize(
    ("family", "strategy", "kind", "size"),
    [
        ("vit", "vefa", "image-classification", 42),
        ("dinov2", "lora(lr=0.05)", "image-classification", None),
        ("resnet", "vefa", "image-classification", None),
        ("resnet", "lora(rank=2, lr=0.05)", "image-classification", None),
        ("siglip", "vefa", "image-classification", 42),
        ("clip", "lora(lr=0.05)", "zero-shot-classification", 42),
    ],
)
def test_images(family, strategy, kind, size, scored_logits):
    random, images = np.random.default_rng(0), []
    for label in "xyz":
        Path("pictures", label).mkdir(parents=True)
        for number in range(2):
            images.append(Image.fromarray(random.integers(0, 255, (20, 20, 3), dtype="uint8")))
            images[-1].save(f"pictures/{label}/{number}.png")
    save = tiny.save_dual_encoder if family in ("clip", "siglip") else tiny.save_image_model
    model = {"id": save(Path("base").resolve(), family), "image_size": size}
    tasks = [{"name": "seen", "kind": kind, "data": {"train": "pictures", "test": "pictures"}}]
    results = clforget.run({"model": model, "train": TRAIN | {"epochs": 3}, "tasks": tasks}, strategies=strategy)
    for adapter in (False, True):
        names = from_card(clforget.export(results, to=f"model{adapter}", adapter=adapter))
        inputs = {**names["processor"](images, return_tensors="pt")}
        inputs |= {"interpolate_pos_encoding": True} if adapter and size else {}
        if kind == "image-classification":
            logits = names["model"](**inputs).logits
        else:
            logits = names["model"](input_ids=names["prompts"], **inputs).logits_per_image
        torch.testing.assert_close(logits, scored_logits["seen"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "strategy", "beams"), [("gpt2", "lora", 1), ("llama", "vefa", 2), ("t5", "lora", 1)]
)
def test_generation(family, strategy, beams):
    keys = {"kind": "text-generation", "prompt": "Say: {other}", "generate": {"beams": beams}}
    task, rows = text_task("reply", ["yes", "no x"], **keys)
    scenario = {"model": text_model(family), "train": TRAIN | {"max_length": 64, "epochs": 3}, "tasks": [task]}
    results = clforget.run(scenario, strategies=f"{strategy}(lr=0.05, targets='all')")
    assert any(predictions(results, "reply"))
    for adapter in (False, True):
        folder = clforget.export(results, to=f"model{adapter}", adapter=adapter)
        names, about = from_card(folder), json.loads((folder / "clforget.json").read_text())
        for (_, other), scored in list(zip(rows, predictions(results, "reply"), strict=True))[:4]:
            prompt = names["prompt"].replace("{other}", other)
            ids = names["tokenizer"](
                prompt, add_special_tokens=about["add_special_tokens"], return_tensors="pt"
            ).input_ids
            written = names["model"].generate(input_ids=ids, **(about["generation"] if adapter else {}))[0]
            new = written if family == "t5" else written[ids.shape[1] :]
            assert names["tokenizer"].decode(new, skip_special_tokens=True).strip() == scored


def test_every_strategy_that_shapes_the_model_is_exported_as_it_was_scored_or_refused(bert_folder, scored_logits):
    (first, rows), (second, _) = text_task("first", ["a", "b"]), text_task("second", ["c", "d"])
    refused = {}
    shaping = [n for n, part in Registry().strategies.items() if {"adapt_model", "eval_weights"} & set(dir(part))]
    for name in shaping:
        results = clforget.run({"model": bert_folder, "train": TRAIN, "tasks": [first, second]}, strategies=name)
        try:
            names = from_card(clforget.export(results, task="first", to=name))
        except UserError as error:
            refused[name] = str(error)
            continue
        inputs = names["tokenizer"]([text for text, _ in rows], padding=True, truncation=True, return_tensors="pt")
        torch.testing.assert_close(names["model"](**inputs).logits, scored_logits["first"], atol=1e-4, rtol=1e-4)
    assert refused.keys() == {"adapter", "ranpac"} and not Path("ranpac").exists()
    assert "cannot be merged" in refused["adapter"] and "replaces the model's heads" in refused["ranpac"]


def test_the_command_chooses_the_checkpoint_and_loses_no_file(scenario, cli):
    scenario["tasks"][0]["name"] = name = "a|<b>"
    results = clforget.run(scenario | {"heads": "shared"}, strategies=["naive", "vefa"], seeds=[0, 1], out="out")
    for entry in scenario["tasks"]:
        Path(entry["data"]["train"]).unlink()

    def export(*arguments):
        return cli("export", "out", "--to", "model", *arguments)

    assert export("-s", "vefa", "--adapter").status == 0
    Path("model/notes.txt").write_text("mine")
    assert export("-s", "naive", "--seed", 1, "--after", name).status == 0
    assert transformers.AutoConfig.from_pretrained("model").id2label == {0: "a", 1: "b"}
    assert Path("model/notes.txt").exists() and not Path("model/adapter_config.json").exists()
    assert (
        f"| a\\|\\<b\\> | accuracy (%) | – | {100 * results.runs[1].scores[name][1]:.1f} |"
        in Path("model/README.md").read_text()
    )
    for arguments, message in [
        ([], "choose a strategy with -s: naive, vefa"),
        (["-s", "naive", "--seed", 2], "unknown seed 2"),
        (["-s", "naive", "--task", "secnd"], "Did you mean 'second'"),
        (["-s", "naive", "--task", "second", "--after", name], "learnt only after"),
        (["-s", "naive", "--adapter"], "Export it without --adapter"),
        (["-s", "naive", "--to", "out"], "neither an empty folder nor an earlier export"),
    ]:
        done = export(*arguments)
        assert done.status == 2 and message in done.err
    assert Path("model/config.json").exists()


def test_a_plugin_file_is_found_again_and_a_change_that_weights_cannot_hold_is_refused(scenario):
    Path("bent.py").write_text(PLUGIN)
    moved = shutil.copytree(scenario["model"], "moved")
    results = clforget.run(scenario, strategies=["bent", "bent(gain=1)"], plugins=["bent.py"])
    assert clforget.export(results.folder, strategy="bent", to="model", model=moved).exists()
    with pytest.raises(UserError, match="changes more than the layers' weights"):
        clforget.export(results.folder, strategy="bent(gain=1)", to="model")
    Path("bent.py").write_text(PLUGIN + "raise SystemExit")
    with pytest.raises(UserError, match="unknown strategy 'bent'"):
        clforget.export(results.folder, strategy="bent", to="model")


def test_the_registry_serves_the_model(scenario):
    results = clforget.run(scenario, strategies="vefa")
    clforget.export(results, task="first", to="model", adapter=True, register="desk")
    assert mlflow.MlflowClient().get_model_version("desk", "1").run_id == results.runs[0].mlflow_run_id
    pipeline = mlflow.transformers.load_model("models:/desk/1")
    texts = [text for text, _ in tiny.text_rows(12, ["a", "b"], 13)]
    assert [answer["label"] for answer in pipeline(texts)] == predictions(results, "first")


def test_the_model_that_a_run_started_from_is_not_replaced(scenario):
    clforget.export(clforget.run(scenario, strategies="frozen"), to="model")
    with pytest.raises(UserError, match="is the model that this run started from"):
        clforget.export(clforget.run(scenario, strategies="frozen", model="model"), to="model")


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_an_audit_of_a_generative_models_classifier_repeats_its_scores(family, adapter):
    probe, _ = text_task("reply", ["yes", "no"], kind="text-generation", metrics=["perplexity"])
    scenario = {
        "model": text_model(family),
        "train": TRAIN,
        "tasks": [text_task("sort", [*"abc"])[0]],
        "probes": [probe],
    }
    results = clforget.run(scenario, strategies="lora(lr=0.05)")
    found = clforget.audit(scenario, tuned=clforget.export(results, to="model", adapter=adapter), diagnostics=False)
    ends = {name: series[-1] for name, series in results.runs[0].scores.items()}
    assert {finding.name: finding.tuned for finding in found.findings} == pytest.approx(ends, rel=1e-4)
