import json
from pathlib import Path

import mlflow
import peft
import pytest
import tiny
import torch
import transformers
from sklearn.metrics import recall_score

import clforget
from clforget import UserError

ROWS = tiny.text_rows(60, ["a", "b", "c"])
LORA = {"r": 2, "target_modules": ["query", "value"], "init_lora_weights": False, "lora_alpha": 8}


@pytest.fixture
def golden(tmp_path):
    base = tiny.save_text_model(tmp_path / "base", labels=["a", "b", "c"], initializer_range=0.5)
    return {"model": base, "tasks": [{"name": "golden", "data": {"test": tiny.write_csv(tmp_path / "gold.csv", ROWS)}}]}


def classifier(folder, **options):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)


def answers(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = model.eval()(**tokenizer([text for text, _ in ROWS], padding=True, return_tensors="pt")).logits
    return ["abc"[output] for output in logits.argmax(1)]


@pytest.mark.parametrize("saved_as", ["whole", "adapter"])
def test_another_tools_model_overall_by_class_and_by_example(golden, saved_as):
    base, targets = golden["model"], [label for _, label in ROWS]
    torch.manual_seed(0)
    tuned = peft.get_peft_model(classifier(base), peft.LoraConfig(task_type="SEQ_CLS", **LORA))
    before, after = answers(classifier(base), base), answers(tuned, base)
    (tuned if saved_as == "adapter" else tuned.merge_and_unload()).save_pretrained("tuned")  # with no tokenizer
    found = clforget.audit(golden, tuned="tuned")
    (finding,) = found.findings
    assert finding.tuned == recall_score(targets, after, average="micro")
    assert finding.change.mean == pytest.approx(finding.tuned - recall_score(targets, before, average="micro"))
    recalls = dict(zip("abc", recall_score(targets, after, average=None), strict=True))
    assert {row["label"]: row["tuned"] for row in finding.classes} == pytest.approx(recalls)
    lost = [f"test:{row + 2}" for row, target in enumerate(targets) if before[row] == target != after[row]]
    assert lost and finding.worse == lost and lost[0] in (found.folder / "audit.html").read_text()
    assert len(found.layers["damage/golden"]) == 4 and found.diagnostics["drift/golden"] > 0


def test_the_gate(scenario, cli):
    (run,) = clforget.run(scenario, strategies="naive+train(lr=0.1)", out="out").runs
    clforget.export("out", to="tuned")
    drop = run.scores["probe"][0] - run.scores["probe"][-1]
    assert drop > 0.02
    Path("gate.yaml").write_text(repr(scenario))

    def audit(*arguments):
        return cli(
            "audit", "gate.yaml", "--base", scenario["model"], "--tuned", "tuned", "--no-diagnostics", *arguments
        )

    done = audit("--max-drop", drop - 0.01, "--out", "gate")
    assert done.status == 1 and "Failed: past the limit on probe" in done.out
    findings = {finding["name"]: finding for finding in json.loads(Path("gate/audit.json").read_text())["findings"]}
    assert [findings["probe"][model] for model in ("base", "tuned")] == run.scores["probe"][::2]
    assert [findings["second"][model] for model in ("base", "tuned")] == run.scores["second"][::2]
    assert audit("--max-drop", drop).status == 0
    assert audit("--set", "probes.probe.max_drop=0.01").status == 1
    assert audit("--max-drop", 0, "--set", "probes.probe.max_drop=0.9").status == 0
    done = audit("--max-drop", 0.1, "--set", "probes=[]")
    assert done.status == 2 and "nothing could fail" in done.err


def test_a_model_that_lost_its_head_fails(golden):
    other = tiny.save_text_model(Path("other"), labels=["x", "y"])
    assert not clforget.audit(golden, tuned=other, max_drop=0.9, diagnostics=False).passed


def test_perplexity_is_limited_by_its_share_and_a_dropped_head_is_put_back(tmp_path):
    base = tiny.save_masked_model(tmp_path / "base")
    tuned = classifier(base)
    with torch.no_grad():
        tuned.bert.encoder.layer[0].output.dense.weight.mul_(-3)
    tuned.save_pretrained("tuned")
    probe = {"name": "text", "kind": "language-modeling", "data": {"test": tiny.write_csv(tmp_path / "text.csv", ROWS)}}
    (finding,) = clforget.audit({"model": base, "probes": [probe]}, tuned="tuned", max_drop=0.5).findings
    assert finding.tuned != finding.base and finding.drop == pytest.approx(finding.tuned / finding.base - 1)


def test_an_adapter_of_a_model_that_is_gone_is_refused(golden, tmp_path):
    other = classifier(tiny.save_text_model(tmp_path / "other", "roberta"))
    peft.get_peft_model(other, peft.LoraConfig(task_type="SEQ_CLS", **LORA)).save_pretrained("tuned")
    (tmp_path / "other").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="base_model_name_or_path"):
        clforget.audit(golden, tuned="tuned")
    with pytest.raises(UserError, match="'nowhere' could not be loaded"):
        clforget.audit(golden, tuned="nowhere")


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: clforget.adapt(model, "vefa")])
def test_the_callback_logs_what_audit_finds_and_leaves_training_alone(scenario, wrap):
    tokenizer = transformers.AutoTokenizer.from_pretrained(scenario["model"])
    rows = [{**tokenizer(text), "label": label} for text, label in tiny.text_rows(16, [0, 1])]

    def trained(*callbacks):
        torch.manual_seed(0)
        settings = transformers.TrainingArguments(
            "work", num_train_epochs=2, learning_rate=0.1, report_to="none", dataloader_pin_memory=False
        )
        model = wrap(classifier(scenario["model"]))
        trainer = transformers.Trainer(
            model, settings, train_dataset=rows, processing_class=tokenizer, callbacks=list(callbacks)
        )
        trainer.train()
        return trainer

    watched, plain = trained(clforget.ProbeCallback(scenario)), trained()
    assert torch.equal(tiny.joined(watched.model.state_dict()), tiny.joined(plain.model.state_dict()))
    logged = {entry["step"]: entry["score/probe"] for entry in watched.state.log_history if "score/probe" in entry}
    (clforget.merge(plain.model) if hasattr(plain.model, "_clforget_adapted") else plain.model).save_pretrained("tuned")
    finding = clforget.audit(scenario, tuned="tuned", diagnostics=False).findings[-1]
    assert list(logged) == [0, 2, 4] and (logged[0], logged[4]) == (finding.base, finding.tuned)
    (run_id,) = mlflow.search_runs(experiment_names=[scenario["name"]])["run_id"]
    history = mlflow.MlflowClient().get_metric_history(run_id, "score/probe")
    assert {point.step: point.value for point in history} == logged
