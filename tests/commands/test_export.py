"""What is exported is called as its model card says, in plain transformers and PEFT, and set against the scores."""

import json
import shutil
from itertools import product
from pathlib import Path

import exports
import numpy as np
import pytest
import tiny
import torch
import transformers
from exports import TRAIN, from_card, image_task, predictions, text_model, text_task
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import clforget
from clforget import UserError
from clforget.plugin_system.registry import Registry

scored_logits = exports.scored_logits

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


@pytest.mark.parametrize(
    ("family", "strategy", "adapter"),
    [
        ("bert", "vefa", "IA3"),
        ("masked", "lora(lr=0.05)+wise_ft", "LORA"),
        ("distilbert", "olora(lr=0.05)", "LORA"),
        ("roberta", "isolated(lr=0.05)", "LORA"),
        ("deberta-v2", "nullspace(rank=2)", "LORA"),
        ("mpnet", "ewc", None),
        ("gpt2", "vefa", "IA3"),
        ("gpt2", "vefa(targets=None)", "LORA"),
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
        for split, number in product(("train", "test"), range(2)):
            Path(split, label).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(random.integers(0, 255, (20, 20, 3), dtype="uint8"))
            image.save(f"{split}/{label}/{number}.png")
            images += [image] * (split == "test")
    save = tiny.save_dual_encoder if family in ("clip", "siglip") else tiny.save_image_model
    model = {"id": save(Path("base").resolve(), family), "image_size": size}
    tasks = [{"name": "seen", "kind": kind, "data": {"train": "train", "test": "test"}}]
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
    assert export("-s", "naive", "--seed", 1, "--after", name, "--overwrite").status == 0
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
        (["-s", "naive", "--adapter", "--overwrite"], "Export it without --adapter"),
        (["-s", "naive", "--to", "out"], "neither an empty folder nor an earlier export"),
    ]:
        done = export(*arguments)
        assert done.status == 2 and message in done.err
    assert Path("model/config.json").exists()


def test_a_results_folder_runs_no_plugin_and_a_change_that_weights_cannot_hold_is_refused(scenario):
    Path("bent.py").write_text(PLUGIN + "open('ran', 'w').close()")
    results = clforget.run(scenario, strategies=["bent", "bent(gain=1)"], plugins=["bent.py"])
    Path("ran").unlink()
    with pytest.raises(UserError, match=r"--plugin \S*bent\.py"):
        clforget.export(results.folder, strategy="bent", to="model")
    assert not Path("ran").exists()
    assert clforget.export(results.folder, strategy="bent", to="model", plugins=["bent.py"]).exists()
    with pytest.raises(UserError, match="changes more than the layers' weights"):
        clforget.export(results.folder, strategy="bent(gain=1)", to="other", plugins=["bent.py"])
    assert results.runs[0].export_obstacle is None and "changes more" in results.runs[1].export_obstacle


def test_a_base_model_that_has_moved_is_named_with_model():
    results = clforget.run({"model": text_model("bert"), "train": TRAIN, "tasks": [text_task("t", "ab")[0]]})
    shutil.move("base", "moved")
    with pytest.raises(UserError, match="--model"):
        clforget.export(results, to="model")
    names = from_card(clforget.export(results, to="model", model="moved"))
    assert [names["answer"](text) for text, _ in text_task("t", "ab")[1]] == predictions(results, "t")


def test_a_family_without_a_stock_classifier_is_known_to_be_refused_when_the_run_ends():
    base = tiny.save_generative_model(Path("base"), "cohere")
    results = clforget.run({"model": base, "train": TRAIN, "tasks": [text_task("t", "ab")[0]]})
    assert "no classifier" in results.runs[0].export_obstacle
    with pytest.raises(UserError, match=results.runs[0].export_obstacle):
        clforget.export(results, to="model")


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def test_the_base_models_files_are_exported_as_they_were_in_the_run(scored_logits):
    task, rows = text_task("t", "ab")
    results = clforget.run({"model": text_model("bert"), "train": TRAIN, "tasks": [task]}, strategies="lora(lr=0.05)")
    scored, words = scored_logits["t"], json.loads(Path("base/tokenizer.json").read_text())["model"]
    edit("base/tokenizer.json", model=words | {"vocab": words["vocab"] | {"w0": 8, "w4": 4}})
    edit("base/config.json", hidden_act="relu")
    for adapter in (False, True):
        names = from_card(clforget.export(results, to=f"model{adapter}", adapter=adapter))
        found = torch.stack([names["logits"](text) for text, _ in rows])
        torch.testing.assert_close(found, scored, atol=1e-4, rtol=1e-4)


def test_an_adapter_that_plain_peft_would_compute_otherwise_is_refused_before_anything_is_written():
    base = tiny.save_image_model(Path("base").resolve(), "vit")
    config = transformers.AutoConfig.from_pretrained(base, image_size=[14, 56])
    transformers.AutoModel.from_config(config).save_pretrained(base)
    results = clforget.run({"model": base, "train": TRAIN, "tasks": [image_task()[0]]}, strategies="lora")
    with pytest.raises(UserError, match=r"not the model that was scored.*without --adapter"):
        clforget.export(results, to="model", adapter=True)
    assert not Path("model").exists() and clforget.export(results, to="model").exists()


@pytest.mark.parametrize("pads", ["</s>", None])
@pytest.mark.parametrize("special", [["</s>"], ["</s>", "<unused>"]])
def test_a_causal_classifier_reads_a_final_eos(special, pads, scored_logits):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens(special)
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 256)])
    base = text_model("gpt2")
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token=pads).save_pretrained(base)
    task, rows = text_task("t", "ab")
    results = clforget.run({"model": base, "train": TRAIN | {"max_length": 30}, "tasks": [task]})
    scored, folder = scored_logits["t"], clforget.export(results, to="model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([text for text, _ in rows], padding=True, truncation=True, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    torch.testing.assert_close(logits, scored, atol=1e-4, rtol=1e-4)
    assert tokenizer("ÿ é").input_ids == core.encode("ÿ é").ids


def test_the_card_reads_and_transforms_images_as_scoring_did(scored_logits):
    base = tiny.save_image_model(Path("base").resolve(), "vit")
    task, files = image_task(transform="rotate(degrees=30)+invert+blur")
    results = clforget.run({"model": base, "train": TRAIN, "tasks": [task]})
    scored = scored_logits["seen"]
    edit("base/preprocessor_config.json", do_normalize=False)
    names = from_card(clforget.export(results, to="model"))
    torch.testing.assert_close(torch.stack([names["logits"](file) for file in files]), scored, atol=1e-4, rtol=1e-4)
    assert [names["answer"](file) for file in files] == predictions(results, "seen")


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


def test_a_lora_is_saved_as_peft_trained_it(bert_folder):
    scenario = {"model": bert_folder, "train": TRAIN, "tasks": [text_task("first", ["a", "b"])[0]]}
    results = clforget.run(scenario, strategies="lora(rank=3, alpha=12, dropout=0.1)")
    folder = clforget.export(results, to="adapter", adapter=True)
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (3, 12, 0.1)
    trained = load_file(results.folder / "checkpoints" / results.runs[0].checkpoints[0] / "weights.safetensors")
    saved, layer = load_file(folder / "adapter_model.safetensors"), "encoder.layer.0.attention.self.query.lora_B"
    assert torch.equal(saved[f"base_model.model.bert.{layer}.weight"], trained[f"backbone.{layer}.default.weight"])
