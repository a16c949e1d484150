"""The gate passes only what it checked."""

import json
import math
import shutil
from pathlib import Path

import datasets
import mlflow
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from outcomes import written
from PIL import Image
from safetensors.torch import load_file, save_file

import clforget
from clforget import UserError

TEXTS = list(dict.fromkeys(text for text, _ in tiny.text_rows(40, ["a", "b", "c"])))


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()


def with_head(folder, labels):
    """The same weights, whatever the labels are called. Each output wins on some of the texts."""
    tiny.save_text_model(Path(folder), labels=labels, initializer_range=0.5)
    edit(folder, "classifier.bias", lambda bias: bias.sub_(logits_of(folder).mean(0)))
    return folder


@torch.no_grad()
def logits_of(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return classifier(folder)(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits


def edit(folder, name, change, file="model.safetensors"):
    weights = load_file(Path(folder, file))
    change(weights[name])
    save_file(weights, Path(folder, file), {"format": "pt"})
    return folder


def copied(folder, to="tuned"):
    return shutil.copytree(folder, to)


def ruined(folder):
    """It always gives its first label."""
    return edit(folder, "classifier.bias", lambda bias: bias[0].fill_(1e3))


def answered_by(folder, labels, /, **keys):
    """A task on which that model is always right, if its outputs stand for `labels`."""
    rows = [(text, labels[output]) for text, output in zip(TEXTS, logits_of(folder).argmax(1), strict=True)]
    assert {label for _, label in rows} == set(labels)
    return {"name": "golden", "data": {"test": tiny.write_csv(Path("golden.csv").resolve(), rows)}, **keys}


def audit(base, tuned, *tasks, probes=(), max_drop=0.02, **keys):
    scenario = {"model": base, "tasks": list(tasks), "probes": list(probes), **keys}
    return clforget.audit(scenario, tuned=tuned, max_drop=max_drop, diagnostics=False, out="out")


def scores(found):
    return [(finding.base, finding.tuned) for finding in found.findings]


def share_of_first(folder):
    return pytest.approx((logits_of(folder).argmax(1) == 0).float().mean().item())


def test_long_texts_are_read_whole_and_what_is_cut_is_counted(cli):
    base = tiny.save_generative_model(Path("base"), tie_word_embeddings=False)
    tuned = edit(copied(base), "transformer.wpe.weight", lambda positions: positions[130:, 0].fill_(-9))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    texts = [" ".join(tiny.WORDS[start:] * 2)[:200] for start in range(3)]

    def perplexity(folder):
        model, rows = transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer(texts)["input_ids"]
        assert all(140 < len(row) < 255 for row in rows)
        ids = [torch.tensor([[tokenizer.eos_token_id, *row]]) for row in rows]
        return math.exp(np.average([model(row, labels=row).loss.item() for row in ids], weights=[*map(len, rows)]))

    def probe(texts):
        file = tiny.write_csv(Path("texts.csv").resolve(), [[text] for text in texts], ["text"])
        return {"name": "long", "kind": "language-modeling", "data": {"test": file}}

    base, tuned = sorted([base, tuned], key=perplexity)
    found = audit(base, tuned, probes=[probe(texts)])
    (finding,) = found.findings
    assert finding.tuned / finding.base == pytest.approx(perplexity(tuned) / perplexity(base), rel=0.01)
    assert (found.passed, finding.cut) == (False, 0)

    scenario = {"model": with_head("bert", ["a", "b"])}
    rows = [*((text, "a") for text in TEXTS[:3]), ("w1 " * 70, "b")]
    scenario["tasks"] = [{"name": "t", "data": {"test": tiny.write_csv(Path("cut.csv"), rows)}}]
    done = cli("audit", written(scenario), "--tuned", "bert", "--no-diagnostics", "--out", "out")
    assert json.loads(Path("out/audit.json").read_text())["findings"][0]["cut"] == 0.25
    assert "25.0%" in done.out and "25.0%" in Path("out/audit.html").read_text()


def test_training_rows_are_left_out_and_a_limit_needs_others(bert_folder):
    rows = [(text, "pq"[number % 2]) for number, text in enumerate(TEXTS)]
    data = {"train": tiny.write_csv(Path("train.csv"), rows[:20]), "test": tiny.write_csv(Path("test.csv"), rows[13:])}
    probe = {"name": "probe", "data": data}
    assert audit(bert_folder, bert_folder, probes=[probe]).findings[0].leaked == 7
    assert "<td>7</td>" in Path("out/audit.html").read_text()
    tiny.write_csv(Path("seen.csv"), rows[:10])
    seen = {"name": "seen", "data": data | {"test": "seen.csv"}}
    with pytest.raises(UserError, match=r"seen.*training rows"):
        audit(bert_folder, bert_folder, probes=[probe, seen])
    unlimited = clforget.audit({"model": bert_folder, "probes": [seen]}, tuned=bert_folder)
    assert (scores(unlimited), unlimited.findings[0].leaked) == ([(None, None)], 10)


def test_only_numbers_are_matched_to_an_unnamed_head():
    base = with_head("base", ["LABEL_0", "LABEL_1"])
    tuned, named = ruined(copied(base)), ["ok", "fraud"]
    with pytest.raises(UserError, match=r"which is which.*labels: \{fraud: LABEL_0"):
        audit(base, tuned, answered_by(base, named), max_drop=None)
    mapped = answered_by(base, named, labels={"ok": "LABEL_0", "fraud": "LABEL_1"})
    found = audit(base, tuned, mapped)
    assert (scores(found), found.passed) == ([(1, share_of_first(base))], False)
    assert scores(audit(base, tuned, answered_by(base, [0, 1]))) == scores(found)

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=named))
    numbered = datasets.Dataset.from_dict({"text": TEXTS, "label": logits_of(base).argmax(1).tolist()}, features)
    numbered.to_parquet("numbered.parquet")
    assert scores(audit(base, tuned, {"name": "t", "data": {"test": "numbered.parquet"}})) == scores(found)


@pytest.mark.parametrize(
    ("outputs", "labels"),
    [(["NEG", "POS"], ["negative", "positive"]), (["neutral", "NEG", "POS"], ["neutral", "negative", "positive"])],
)
def test_a_limit_that_cannot_be_checked_does_not_pass(scenario, outputs, labels):
    base = with_head("base", outputs)
    tuned, task = ruined(copied(base)), answered_by(base, labels)
    for other in (tuned, ruined(with_head("renamed", labels))):
        with pytest.raises(UserError, match=r"golden: its limit cannot be checked.*NEG, POS"):
            audit(base, other, task, probes=scenario["probes"])
    found = audit(base, tuned, task | {"labels": dict(zip(labels, outputs, strict=True))}, probes=scenario["probes"])
    assert (scores(found)[0], found.passed) == ((1, share_of_first(base)), False)


def test_heads_may_name_and_order_their_labels_differently():
    base, unnamed = with_head("base", ["ok", "fraud"]), with_head("unnamed", ["LABEL_0", "LABEL_1"])
    swapped = with_head("swapped", ["fraud", "ok"])
    for folder in (unnamed, swapped):
        for name in ("classifier.weight", "classifier.bias"):
            edit(folder, name, lambda weight: weight.copy_(weight.flip(0)))
    task = answered_by(base, ["ok", "fraud"], labels={"fraud": "LABEL_0", "ok": "LABEL_1"})
    assert scores(audit(base, unnamed, task)) == [(1, 1)]
    assert scores(audit(base, swapped, answered_by(base, [0, 1]))) == [(1, 1)]


def test_new_classes_do_not_hide_a_drop_on_the_old_ones():
    tuned, base = with_head("tuned", ["a", "b", "c"]), with_head("base", ["a", "b"])
    old, new = logits_of(base).argmax(1).tolist(), logits_of(tuned).argmax(1).tolist()
    rows = [(text, "abc"[2 if n == 2 else o]) for text, o, n in zip(TEXTS, old, new, strict=True)]
    kept = [o == n for o, n in zip(old, new, strict=True) if n != 2]
    found = audit(base, tuned, {"name": "t", "data": {"test": tiny.write_csv(Path("t.csv"), rows)}}, max_drop=0.2)
    assert scores(found)[1] == (1, pytest.approx(np.mean(kept)))
    assert [finding.breached for finding in found.findings] == [False, True]


def test_a_task_with_some_old_classes_and_a_new_one_is_checked_on_the_old():
    base = with_head("base", ["a", "b", "c"])
    task = answered_by(base, ["new", "b", "new"])
    found = audit(base, ruined(with_head("tuned", ["new", "a", "b", "c"])), task)
    whole, old = found.findings
    assert whole.tuned > whole.base == pytest.approx((logits_of(base).argmax(1) == 1).float().mean().item())
    assert (old.base, old.tuned, found.passed) == (1, 0, False)


def test_a_base_without_a_head_had_nothing_to_forget_there(scenario):
    tuned = with_head("tuned", ["no", "yes"])
    base, probes = tiny.save_text_model(Path("base"), initializer_range=0.5), scenario["probes"]
    found = audit(base, tuned, answered_by(tuned, ["no", "yes"]), probes=probes)
    assert (scores(found)[0], found.passed, "No limit applies to golden" in found.outcome) == ((None, 1), True, True)
    for task in (answered_by(tuned, ["no", "yes"], max_drop=0.1), answered_by(tuned, ["bad", "good"])):
        with pytest.raises(UserError, match="cannot be checked"):
            audit(base, tuned, task, probes=probes)


def test_a_limit_that_lets_anything_pass_is_refused_before_any_model_loads(scenario):
    (probe,) = scenario["probes"]
    with pytest.raises(UserError, match=r"--max-drop 2 .* write 0\.02"):
        audit("nowhere", "nowhere", probes=[probe], max_drop=2)
    with pytest.raises(UserError, match="max_drop 1 would let any drop"):
        audit("nowhere", "nowhere", probes=[probe | {"max_drop": 1}])
    base = tiny.save_generative_model(Path("base"))
    assert audit(base, base, probes=[probe | {"kind": "language-modeling"}], max_drop=2).passed


@pytest.mark.parametrize(
    ("weight", "value"),
    [
        ("bert.embeddings.position_embeddings.weight", math.inf),  # its last row, which no text reaches
        ("cls.seq_relationship.weight", math.nan),  # never loaded
        ("bert.encoder.layer.0.output.dense.weight", math.nan),
        ("bert.encoder.layer.0.output.LayerNorm.weight", 3e38),  # finite, but the outputs are not
    ],
)
def test_what_is_not_finite_fails_on_disk_too(scenario, cli, weight, value):
    base = copied(scenario["model"], "base")
    transformers.BertForPreTraining.from_pretrained(base).save_pretrained(base)
    tuned = edit(copied(base), weight, lambda values: values[-1].fill_(value))
    assert audit(base, base, probes=scenario["probes"]).passed
    done = cli("audit", written({"model": base, "probes": scenario["probes"]}), "--tuned", tuned, "--out", "out")
    assert (done.status, "not finite" in done.out) == (1, True)
    assert json.loads(Path("out/audit.json").read_text())["passed"] is False
    assert "not finite" in Path("out/audit.html").read_text()


def test_an_adapter_that_is_not_finite_fails(scenario):
    base = with_head("base", ["a", "b"])
    adapted = peft.get_peft_model(classifier(base), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    next(weight for name, weight in adapted.named_parameters() if "lora_B" in name).data.fill_(math.nan)
    adapted.save_pretrained("tuned")
    assert not audit(base, "tuned", probes=scenario["probes"]).passed


@pytest.mark.parametrize(
    "mistake", [("--tuned", "nowhere"), ("--max-drop", 2), ("--set", "colour=red"), ("--device", "abacus")]
)
def test_an_audit_that_breaks_off_leaves_no_earlier_verdict(scenario, cli, mistake):
    command = ["audit", written(scenario | {"tasks": []}), "--tuned", scenario["model"], "--no-diagnostics"]
    assert cli(*command, "--max-drop", 0).status == 0
    assert len(list(Path("runs").glob("*/audit.*"))) == 2
    assert cli(*command, *mistake).status == 2
    assert list(Path("runs").glob("*/audit.*")) == []


@pytest.mark.parametrize("name", ["audit.json", "audit.html", "layers.png"])
def test_a_file_of_the_users_is_not_replaced(scenario, name):
    Path(name).write_text("mine")
    with pytest.raises(UserError, match="is not replaced"):
        clforget.audit(scenario, tuned=scenario["model"], out=".")
    assert Path(name).read_text() == "mine"


def test_examples_can_be_kept_out_of_the_folder():
    base = with_head("base", ["a", "b"])
    tuned, task = ruined(copied(base)), answered_by(base, ["a", "b"])

    def quoted(**keys):
        audit(base, tuned, task, **keys)
        return any(text in file.read_text() for file in Path("out").glob("audit.*") for text in TEXTS)

    assert (quoted(), quoted(examples="none")) == (True, False)


def test_each_model_reads_images_through_its_own_processor():
    base = tiny.save_image_model(Path("base"), "vit", labels=["a", "b"])
    model = transformers.AutoModelForImageClassification.from_pretrained(base)
    colours = np.random.default_rng(0).integers(0, 255, (24, 3)).tolist()
    images = [Image.new("RGB", (28, 28), tuple(colour)) for colour in colours]

    def answers(folder):
        pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
        return model(**pixels).logits.argmax(1).numpy()

    for number, (image, output) in enumerate(zip(images, answers(base), strict=True)):
        Path("images", "ab"[output]).mkdir(parents=True, exist_ok=True)
        image.save(Path("images", "ab"[output], f"{number}.png"))
    model.save_pretrained("bare")
    transformers.ViTImageProcessor(size={"height": 28, "width": 28}, image_mean=[0.9, 0, 0.9]).save_pretrained(
        copied("bare")
    )
    task = {"name": "t", "kind": "image-classification", "data": {"test": "images"}}
    expected = np.mean(answers("tuned") == answers(base))
    assert expected < 1 and scores(audit(base, "tuned", task)) == [(1, pytest.approx(expected))]
    assert scores(audit(base, "bare", task)) == [(1, 1)]
    adapted = transformers.AutoModelForImageClassification.from_pretrained(Path("tuned").resolve())
    peft.get_peft_model(adapted, peft.LoraConfig(target_modules="all-linear")).save_pretrained("adapter")
    assert scores(audit(base, "adapter", task)) == [(1, pytest.approx(expected))]  # as its own base reads them


def test_a_second_trainer_in_one_mlflow_run_goes_on_from_the_first(scenario, store):
    tokenizer = transformers.AutoTokenizer.from_pretrained(scenario["model"])
    rows = [{**tokenizer(text), "label": label} for text, label in tiny.text_rows(16, [0, 1])]
    model, measured = classifier(scenario["model"]), []
    client = mlflow.MlflowClient(store)
    run_id = client.create_run("0").info.run_id
    with mlflow.start_run(run_id):
        for rate in (0.0, 0.5):
            settings = transformers.TrainingArguments(
                "work", num_train_epochs=1, learning_rate=rate, report_to="none", dataloader_pin_memory=False
            )
            callbacks = [clforget.ProbeCallback(scenario)]
            trainer = transformers.Trainer(
                model, settings, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks
            )
            trainer.train()
            measured += [entry["score/probe"] for entry in trainer.state.log_history if "score/probe" in entry]
    history = sorted((point.step, point.value) for point in client.get_metric_history(run_id, "score/probe"))
    assert history == list(zip([0, 2, 3, 5], measured, strict=True))
    assert client.get_run(run_id).data.metrics["score/probe"] == measured[-1] != measured[0]
