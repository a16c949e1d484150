"""What `protect` and `remember` keep for the next script, and how that finds its model again."""

import json
import logging
from pathlib import Path

import peft
import pytest
import tiny
import torch
import trainers
import transformers

import clforget
from clforget import UserError
from clforget.integrations.protection.state import read_about, read_content
from clforget.tracking.atomic_io import read_checked, write_checked


@pytest.fixture(autouse=True)
def base():
    trainers.seen()
    return trainers.save_model("base")


def month(folder, strategy, seed, save, *, labels=trainers.LABELS, state="state", taught=None, **options):
    names = {"id2label": dict(enumerate(labels)), "ignore_mismatched_sizes": True}
    torch.manual_seed(seed)
    model, tokenizer = trainers.load(folder, **names, **options)
    rows = trainers.rows_for(model, tokenizer, seed, labels=taught or labels)
    trainer = trainers.watched(trainers.trainer_for(model, tokenizer, rows), strategy, state)
    trainer.train()
    trainer.save_model(save)
    return model


def versions():
    return {
        int(folder.name): [task["name"] for task in read_about(folder)["tasks"]] for folder in Path("state").iterdir()
    }


@pytest.mark.parametrize(
    "strategy", ["ewc(strength=500)", "si", "replay", "derpp", "er_ace", "lwf", "nullspace(rank=4)", "analytic"]
)
def test_new_labels_are_matched_by_name_wherever_they_stand(strategy):
    month("base", strategy, 0, "first")
    found = []
    for labels in (("x", "y", "z", "v", "w"), ("v", "Z", "x", "w", "y")):
        model, tokenizer = trainers.load("first", id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True)
        order = [[label.lower() for label in labels].index(name) for name in "xyzvw"]
        with torch.no_grad():
            model.classifier.weight[order] = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
        rows = trainers.rows_for(model, tokenizer, 1, labels=("v", "w"))
        trainers.watched(trainers.trainer_for(model, tokenizer, rows), strategy).train()
        found.append(model(**tokenizer(["w1 w2", "w7 w9"], return_tensors="pt")).logits[:, order])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_wider_head_gets_the_old_rows_back_and_the_fisher_is_on_those_alone():
    first = month("base", "ewc", 0, "first")
    model, tokenizer = trainers.load("first", id2label=dict(enumerate("vzxy")), ignore_mismatched_sizes=True)
    rows = trainers.rows_for(model, tokenizer, labels=("v",))
    loader = torch.utils.data.DataLoader(rows, collate_fn=collator(tokenizer))
    protection = clforget.Protection(model, "ewc", loader, state="state")
    assert torch.equal(model.classifier.weight[[2, 3, 1]], first.classifier.weight)
    then = read_content(Path("state/1"), tiny.CPU)["strategies"]["ewc"]["penalties"][0]["fisher"]
    now = protection._training.strategies[0].state["penalties"][0]["fisher"]
    name = "heads.shared.blocks.0.weight"
    assert torch.equal(now[name][[2, 3, 1]], then[name])
    assert not now[name][0].any()


def test_a_script_that_runs_again_starts_from_the_same_state():
    month("base", "ewc", 0, "first")
    month("base", "ewc(samples=4)", 0, "first again")
    month("first", "ewc", 1, "second")
    month("first", "ewc(strength=1)", 1, "second again")
    month("second", "ewc", 2, "third")
    assert [len(tasks) for _, tasks in sorted(versions().items())] == [1, 1, 2, 2, 3]
    assert {file.suffix for file in Path("state").rglob("*.*")} == {".json", ".safetensors"}


def test_it_knows_its_model_in_16_bits_and_refuses_any_other():
    month("base", "ewc", 0, "first")
    month("first", "ewc", 1, "second", dtype=torch.bfloat16)
    for other in ("base", trainers.save_model("other", initializer_range=0.3)):
        with pytest.raises(UserError, match="state belongs to another model"):
            month(other, "ewc", 1, "never")
    assert len(versions()) == 2


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("lora+mas", {}, "the state has nothing for mas, since it was made with lora.ewc"),
        ("lora(rank=2)+ewc", {}, "lora goes on with the state's adapter"),
        ("lora(alpha=64, lr=1)+ewc", {}, "lora goes on with the state's adapter"),
        ("vefa+ewc", {}, "ewc has statistics of .*lora_A.*, which now is frozen or has other values"),
        ("lora+ewc", {"labels": ("x", "y", "other")}, "the state knows the label 'z'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(strategy, options, message):
    month("base", "lora(lr=1)+ewc", 0, "first")
    with pytest.raises(UserError, match=message):
        month("first", strategy, 1, "never", **options)


def test_a_damaged_or_later_state_says_so():
    month("base", "ewc", 0, "first")
    Path("state/1/state.safetensors").write_bytes(b"other")
    with pytest.raises(UserError, match="state/1 is damaged"):
        month("first", "ewc", 1, "never")
    manifest = Path("state/1/checkpoint.json")
    write_checked(manifest, json.loads(manifest.read_text())["format"], read_checked(manifest, 99) | {"protect": 99})
    with pytest.raises(UserError, match="from a later clforget"):
        month("first", "ewc", 1, "never")


@pytest.mark.parametrize("strategy", ["ewc(strength=50)", "replay(per_batch=2)", "lwf", "mas"])
def test_remember_makes_the_state_that_training_would_have_left(strategy):
    month("base", strategy, 0, "first", state="trained")
    trainers.seen()
    month("first", strategy, 1, "second", state="trained")
    expected = trainers.seen()

    model, tokenizer = trainers.load("first")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    rows = [row | {"text": "unused"} for row in trainers.rows_for(model, tokenizer)]
    clforget.remember(
        model, torch.utils.data.DataLoader(rows, 4, collate_fn=collator(tokenizer)), strategy, state="state", seed=42
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    month("first", strategy, 1, "second")
    trainers.assert_same_gradients(trainers.seen(), expected)


def collator(tokenizer):
    padding = transformers.DataCollatorWithPadding(tokenizer)
    return lambda rows: padding([{name: row[name] for name in row if name != "text"} for row in rows])


@pytest.mark.parametrize("strategy", ["analytic", "nullspace(rank=4)", "lora+ewc"])
def test_remember_leaves_the_model_alone_and_may_be_run_twice(strategy):
    model, tokenizer = trainers.load("base")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for _ in range(2):
        rows = [row | {"text": "unused"} for row in trainers.rows_for(model, tokenizer)]
        clforget.remember(model, rows, strategy, state="state")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    month("base", strategy, 1, "next", labels=tuple("xyzv"), taught=("v",))
    assert versions() == {1: ["task-1"], 2: ["task-1"], 3: ["task-1", "task-2"]}


def test_remember_refuses_what_it_cannot_do():
    model, tokenizer = trainers.load("base")
    with pytest.raises(UserError, match="si learns what to keep while the model trains"):
        clforget.remember(model, trainers.rows_for(model, tokenizer), "si", state="state")
    with pytest.raises(UserError, match="no input_ids. Tokenise the rows first"):
        clforget.remember(model, [{"text": "w1", "label": 0}], "ewc", state="state")


def test_a_reference_is_a_task_that_came_first():
    model, tokenizer = trainers.load("base")
    old, new = (trainers.rows_for(model, tokenizer, seed) for seed in (0, 1))
    trainer = trainers.trainer_for(model, tokenizer, new, logging_steps=1)
    clforget.protect(trainer, "ewc(protect='old')+replay(protect='old')", "state", references={"old": old}).train()
    assert trainer.state.log_history[1]["loss_ewc"] > 0
    assert trainer.state.log_history[0]["loss_replayed"] > 0
    trainer.save_model("first")
    month("first", "ewc+replay", 2, "second")  # its buffer has the reference's rows


def test_with_nothing_to_protect_it_says_so(caplog):
    with caplog.at_level(logging.WARNING, "clforget"):
        month("base", "ewc", 0, "first")
        month("first", "ewc", 1, "second")
    assert caplog.text.count("ewc protects earlier tasks, and knows of none") == 1


def test_a_merged_peft_adapter_is_the_same_model_but_has_not_the_same_weights():
    def trainer_on(folder, seed):
        model, tokenizer = trainers.load(folder)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
        return trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer, seed), learning_rate=1.0)

    trainer = clforget.protect(trainer_on("base", 0), "ewc+replay", "state")
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained("merged")
    trainer.processing_class.save_pretrained("merged")
    with pytest.raises(UserError, match="belongs to another model"):
        clforget.protect(trainer_on("base", 1), "replay", "state").train()
    with pytest.raises(UserError, match="ewc has statistics of"):
        clforget.protect(trainer_on("merged", 1), "ewc", "state").train()
    clforget.protect(trainer_on("merged", 1), "replay", "state").train()
    assert versions()[2] == ["task-1", "task-2"]


def test_on_a_frozen_backbone_the_head_tells_the_models_apart():
    month("base", "frozen+replay", 0, "first")
    month("first", "frozen+replay", 1, "second")
    month("first", "frozen+replay", 2, "corrected")
    assert [len(tasks) for _, tasks in sorted(versions().items())] == [1, 2, 2]


@pytest.mark.parametrize("strategy", ["ewc", "l2sp"])
def test_new_tokens_are_free_to_train(strategy):
    month("base", strategy, 0, "first")
    model, tokenizer = trainers.load("first")
    model.resize_token_embeddings(50, mean_resizing=False)
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer, 1))
    trainers.seen()
    trainers.watched(trainer, strategy).train()
    gradient = trainers.seen()[-1]["backbone.embeddings.word_embeddings.weight"]
    assert gradient[:44].any() and not gradient[44:].any()


def test_after_qlora_a_merged_model_goes_on_and_the_quantized_base_does_not():
    bits = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}

    def trainer_on(folder, seed):
        model, tokenizer = trainers.load(folder, **bits)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        rows = trainers.rows_for(model, tokenizer, seed)
        trainer = trainers.trainer_for(model, tokenizer, rows, peft_config=lora, bf16=True, learning_rate=1.0)
        return clforget.protect(trainer, "replay", "state")

    (trainer := trainer_on(trainers.save_model("chat", "llama", hidden_size=64, intermediate_size=64), 0)).train()
    trainer.save_model("adapter")
    peft.PeftModel.from_pretrained(trainers.load("chat")[0], "adapter").merge_and_unload().save_pretrained("merged")
    trainer.processing_class.save_pretrained("merged")
    with pytest.raises(UserError, match="its first training began with this one, on other data"):
        trainer_on("chat", 1).train()
    trainer_on("merged", 1).train()
    assert versions()[2] == ["task-1", "task-2"]
