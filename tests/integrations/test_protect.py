"""Under `protect`, each strategy does what it does in our own loop, and the trainer stays the user's."""

import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tiny
import torch
import trainers
import transformers
from safetensors.torch import load_file
from trainers import assert_same_gradients, in_our_loop, in_two_scripts

import clforget
from clforget.integrations.protection.state import map_tensors, read_content
from clforget.plugin_system.registry import Registry

REHEARSE = "rehearse(samples=8, every=1)"
FOR_CLASSES = [
    *("naive", "frozen", "bitfit", "lora", "vefa(max_scale=0.001)", "vera(rank=4)", "lorfa", "olora", "osf"),
    *("ewc(strength=50)", "l2sp(strength=5)", "mas", "si", "replay(per_batch=3)", "agem", "derpp", "er_ace"),
    *("lwf", "coai", "freelb", "r3f(sigma=0.1)", "scl", "eaft", "asft", "analytic"),
    *("nullspace(rank=4, refit=3)", "lora(lr=0.3)+ewc(strength=50)", "replay+lwf"),
]
FOR_TOKENS = [REHEARSE, "ewc(strength=50)", "replay", "asft", "eaft", "lwf", "coai", "nullspace(rank=4)"]
#: They are in test_protect_kinds.py.
ELSEWHERE = ["extendner", "zscl"]
REFUSED = {
    "wise_ft": "is scored with other weights",
    "isolated": "is scored with other weights",
    "joint": "trains on all earlier data",
    "ncm": "solves later tasks without training",
    "ranpac": "solves later tasks without training",
    "adapter": "cannot be merged",
}


@pytest.fixture(autouse=True)
def nothing_seen():
    trainers.seen()


def test_every_strategy_is_compared_or_refused():
    names = {text.partition("(")[0] for text in [*FOR_CLASSES, *FOR_TOKENS, *ELSEWHERE, *REFUSED]}
    assert set(Registry().strategies) <= names


@pytest.mark.parametrize(
    ("family", "strategy"),
    [
        *(("bert", text) for text in FOR_CLASSES),
        *(("llama", text) for text in FOR_TOKENS),
        *(("t5", text) for text in (REHEARSE, "lora+eaft+lwf")),
    ],
)
def test_each_update_has_the_gradient_that_it_has_in_our_loop(family, strategy):
    folder = trainers.save_model("base", family)
    assert_same_gradients(in_two_scripts(folder, strategy), in_our_loop(folder, strategy))


@pytest.mark.parametrize(
    ("family", "strategy"),
    [
        *(("bert", text) for text in ("ewc(strength=50)", "replay(per_batch=3)", "coai", "agem", "derpp", "eaft")),
        *(("llama", text) for text in (REHEARSE, "replay(per_batch=3)+l2sp(strength=5)", "asft")),
    ],
)
def test_with_accumulation_and_checkpointing_too(family, strategy):
    folder = trainers.save_model("base", family)
    theirs = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "activation_checkpointing": True}
    found = in_two_scripts(folder, strategy, **theirs)
    assert_same_gradients(found, in_our_loop(folder, strategy, batch_size=2, accumulate=2))


def test_beside_a_summed_loss_the_terms_are_summed_too():
    folder, strategy = trainers.save_model("base"), "ewc(strength=50)+replay(per_batch=3)+coai+r3f(sigma=0)"
    theirs = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "averages": False}
    found = in_two_scripts(folder, strategy, learning_rate=trainers.RATE / 2, max_grad_norm=2, **theirs)
    assert_same_gradients(found, in_our_loop(folder, strategy, batch_size=2, accumulate=2))


def test_a_strategys_own_module_trains_and_goes_on():
    folder, strategy = trainers.save_model("base"), "coai(projector=True)"
    found = in_two_scripts(folder, strategy, max_grad_norm=0)  # a trainer clips the model's weights alone
    assert_same_gradients(found, in_our_loop(folder, strategy, clip=None))


def trained(folder, strategy, state=None, dtype=torch.float32, **changes):
    transformers.set_seed(0)
    model, tokenizer = trainers.load(folder, dtype=dtype)
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer, 1), **changes)
    (clforget.protect(trainer, strategy, state) if strategy else trainer).train()
    return trainer


def weights(trainer):
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    ("family", "strategy", "changes"),
    [
        ("bert", "ewc(strength=0)+l2sp(strength=0)+mas(strength=0)+replay(per_batch=0)", {}),
        (
            "bert",
            "lwf(strength=0)+r3f(strength=0)+scl(strength=0)",
            {"gradient_accumulation_steps": 2, "averages": False},
        ),
        ("bert", "ewc(strength=0)+lwf(strength=0)", {"dtype": torch.bfloat16}),
        ("llama", "rehearse(strength=0, keep_tasks=False)+lwf(strength=0)", {"bf16": True}),
        ("llama", "ewc(strength=0)+asft(strength=0, weighted=False)", {"peft_config": "lora"}),
    ],
)
def test_at_a_strength_of_0_it_ends_with_the_weights_of_a_plain_training(family, strategy, changes):
    dropout = {"hidden_dropout_prob": 0.2} if family == "bert" else {"attention_dropout": 0.2}
    folder = trainers.save_model("base", family, **dropout)
    changes = changes | {"optim": "adamw_torch", "weight_decay": 0.1, "train_sampling_strategy": "random"}

    def options():
        return changes | ({"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")} if "peft_config" in changes else {})

    if "peft_config" not in changes:
        model, tokenizer = trainers.load(folder)
        rows = trainers.rows_for(model, tokenizer)
        clforget.remember(model, rows, strategy, state="state", tokenizer=tokenizer)
    found = weights(trained(folder, strategy, "state", **options()))
    torch.testing.assert_close(found, weights(trained(folder, None, **options())), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "strategy"),
    [
        ("bert", "si+derpp+coai"),
        ("bert", "nullspace(rank=4, refit=3)"),
        ("bert", "olora+replay(per_batch=2)"),
        ("llama", f"{REHEARSE}+l2sp+ewc"),
    ],
)
def test_a_resumed_training_ends_as_an_unbroken_one(family, strategy):
    model, tokenizer = trainers.load(trainers.save_model("base", family))
    first = clforget.protect(
        trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer)), strategy, "state"
    )
    first.train()
    first.save_model("first")
    changes = {"num_train_epochs": 2, "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}
    unbroken = trained("first", strategy, "state", **changes)

    model, tokenizer = trainers.load("first")
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer, 1), **changes)
    clforget.protect(trainer, strategy, "state").train("work/checkpoint-1")
    torch.testing.assert_close(weights(trainer), weights(unbroken))
    states = [read_content(Path("state", number), tiny.CPU)["strategies"] for number in "23"]
    torch.testing.assert_close(*map(tensors_in, states))


def tensors_in(state):
    found = []
    map_tensors(found.append, state)
    return found


@pytest.mark.parametrize("strategy", ["vefa", "lora+ewc", "nullspace(rank=4)", "osf"])
def test_checkpoints_and_the_best_model_have_the_adapter_merged(strategy):
    model, tokenizer = trainers.load(trainers.save_model("base"))
    names, rows, logits = set(model.state_dict()), trainers.rows_for(model, tokenizer), {}
    batch = tokenizer(["w1 w2 w3", "w8"], padding=True, return_tensors="pt")

    class Noting(transformers.TrainerCallback):
        def on_save(self, args, state, control, **parts):
            logits[state.global_step] = model(**batch).logits.detach()

    changes = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    changes |= {"load_best_model_at_end": True, "metric_for_best_model": "early", "optim": "adamw_torch"}
    trainer = transformers.Trainer(
        model,
        trainers.arguments(**changes),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
        compute_metrics=lambda _: {"early": -len(logits)},
        callbacks=[Noting()],
    )
    clforget.protect(trainer, strategy).train()
    assert not torch.allclose(logits[1], logits[2], atol=1e-4)
    for step, expected in logits.items():
        torch.testing.assert_close(
            trainers.load(f"work/checkpoint-{step}")[0](**batch).logits, expected, atol=1e-4, rtol=0
        )
    torch.testing.assert_close(model(**batch).logits, logits[1], atol=1e-4, rtol=0)
    assert set(model.state_dict()) == names
    assert all(weight.requires_grad for weight in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())


def test_an_interrupted_trainer_still_saves_and_resumes():
    folder, changes = trainers.save_model("base"), {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2}
    unbroken = trained(folder, "lora(lr=0.5)+si", output_dir="other", **changes)

    class Interrupting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            if state.global_step == 3:
                trainer.remove_callback(self)
                raise KeyboardInterrupt

    model, tokenizer = trainers.load(folder)
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer, 1), **changes)
    trainer.add_callback(Interrupting())
    with pytest.raises(KeyboardInterrupt):
        clforget.protect(trainer, "lora(lr=0.5)+si").train()
    trainer.save_model("saved")
    assert load_file("saved/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    trainer.train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(trainer), weights(unbroken))


def test_a_second_train_is_the_next_task():
    folder, strategy = trainers.save_model("base"), "lora(lr=0.3)+ewc(strength=50)"
    model, tokenizer = trainers.load(folder)
    trainer = trainers.watched(
        trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer)), strategy, None
    )
    trainer.train()
    trainer.train_dataset = trainers.rows_for(model, tokenizer, 1)
    trainer.train()
    assert_same_gradients(trainers.seen(), in_our_loop(folder, strategy))


@pytest.mark.parametrize("changes", [{"padding_free": True, "max_length": None}, {"packing": True, "max_length": 128}])
def test_packed_batches_are_read_as_their_texts(changes):
    folder, strategy = trainers.save_model("base", "llama"), "asft(strength=1)+ewc(strength=50, fisher='empirical')"
    # Packing puts the rows in another order, so every update has them all.
    found = in_two_scripts(folder, strategy, per_device_train_batch_size=8, **changes)
    assert_same_gradients(found, in_our_loop(folder, strategy, batch_size=8))


def test_the_users_forward_pass_is_not_made_again():
    model, tokenizer = trainers.load(trainers.save_model("base"))
    calls = []
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer))
    model.bert.encoder.register_forward_hook(lambda *_: calls.append(None))
    clforget.protect(trainer, "eaft+scl").train()
    assert len(calls) == trainers.ROWS // trainers.BATCH


def test_in_fp16_a_penalty_goes_on_unscaled_gradients():
    folder, strategy = trainers.save_model("base"), "l2sp(strength=5)+scl"
    model, tokenizer = trainers.load(folder)
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer), max_grad_norm=0.5)
    # Accelerate makes a scaler only for a GPU.
    accelerator = trainer.accelerator
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", 1024), False
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainers.watched(trainer, strategy).train()
    assert_same_gradients(trainers.seen(), in_our_loop(folder, strategy, clip=0.5)[:2])


@pytest.mark.parametrize("strategy", [REHEARSE, "ewc(strength=1e5)"])
def test_it_protects_a_peft_adapter_on_4_bit_weights(strategy):
    folder = trainers.save_model("base", "llama", hidden_size=64, intermediate_size=64)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for month in (0, 1):
        model, tokenizer = trainers.load(folder, quantization_config=bits, device_map="cpu")
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        if month:
            model, config = peft.PeftModel.from_pretrained(model, "adapter", is_trainable=True), None
        rows = trainers.rows_for(model, tokenizer, month)
        trainer = trainers.trainer_for(model, tokenizer, rows, peft_config=config, logging_steps=1, bf16=True)
        codes = {weight: weight.data.clone() for weight in model.parameters() if weight.dtype == torch.uint8}
        clforget.protect(trainer, strategy, "state").train()
        trainer.save_model("adapter")
        assert codes and all(torch.equal(weight.data, before) for weight, before in codes.items())
    assert trainer.state.log_history[1][f"loss_{strategy.partition('(')[0]}"] > 0


@pytest.mark.parametrize("strategy", ["nullspace(rank=4, refit=3)", "vefa+ewc", "analytic", "lwf+replay"])
def test_a_model_in_bf16_needs_no_autocast(strategy):
    folder = trainers.save_model("base")
    for month in (0, 1):
        model, tokenizer = trainers.load(folder, dtype=torch.bfloat16)
        trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer, month))
        trainers.watched(trainer, strategy).train()
        trainer.save_model(folder := "saved")
    assert_same_gradients(trainers.seen()[:1], in_our_loop("base", strategy)[:1], share=0.3)


@pytest.mark.parametrize(("strategy", "reason"), [*REFUSED.items(), ("ewc+train(epochs=1)", "leave train")])
def test_what_cannot_work_is_refused_at_once(strategy, reason):
    model, tokenizer = trainers.load(trainers.save_model("base"))
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer))
    with pytest.raises(clforget.UserError, match=reason):
        clforget.protect(trainer, strategy)
    assert type(trainer) is transformers.Trainer


class Doubling(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * model(**inputs).loss


def test_a_loss_of_the_users_own_stays():
    model, tokenizer = trainers.load(folder := trainers.save_model("base"))
    rows = trainers.rows_for(model, tokenizer)
    trainer = Doubling(model, trainers.arguments(), train_dataset=rows, processing_class=tokenizer)
    with pytest.raises(
        clforget.UserError, match="eaft changes the task's loss, and this Doubling has a loss of its own"
    ):
        clforget.protect(trainer, "eaft")
    trainers.watched(trainer, "scl(strength=0)").train()
    found, (expected, *_) = trainers.seen(), in_our_loop(folder, "naive")
    assert_same_gradients(found[:1], [{name: 2 * gradient for name, gradient in expected.items()}])


def test_a_refusal_by_the_strategy_leaves_the_model_as_it_was():
    model, tokenizer = trainers.load(trainers.save_model("base"))
    names = list(model.state_dict())
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer))
    with pytest.raises(clforget.UserError, match="cannot write examples of its own"):
        clforget.protect(trainer, "lora+rehearse").train()
    assert list(model.state_dict()) == names
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_plain_loop_gets_the_same_gradients():
    strategy = "lora(lr=0.3)+replay(per_batch=3)+ewc(strength=50)"
    folder = trainers.save_model("base")
    for month in (0, 1):
        model, tokenizer = trainers.load(folder)
        collator = transformers.DataCollatorWithPadding(tokenizer)
        loader = torch.utils.data.DataLoader(trainers.rows_for(model, tokenizer, month), 2, collate_fn=collator)
        options = {"state": "state", "accumulate": 2, "seed": 42, "plugins": [trainers.Watcher]}
        protection = clforget.Protection(model, f"{strategy}+watcher", loader, **options)
        optimizer = torch.optim.SGD(protection.param_groups(), lr=trainers.RATE)
        for number, batch in enumerate(loader):
            protection.backward(model(**batch).loss, batch)
            if number % 2:
                protection.before_update()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                terms = protection.after_update()
        protection.finish()
        model.save_pretrained(folder := "saved")
        tokenizer.save_pretrained(folder)
    assert terms.keys() == {"ewc", "replayed"}
    assert_same_gradients(trainers.seen(), in_our_loop("base", strategy, batch_size=2, accumulate=2))


def test_it_loads_no_library_for_data_tracking_or_clusters():
    trainers.save_model("base")
    script = """
import sys, transformers, clforget
model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
arguments = transformers.TrainingArguments("work", report_to=[], use_cpu=True, max_steps=1)
trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [0, 5, 2], "label": 1}])
clforget.protect(trainer, "ewc", "state").train()
assert not {"avalanche", "mlflow", "dask", "distributed"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Failing(clforget.Strategy):
    name = "failing"

    @clforget.hookimpl
    def after_task(self):
        raise torch.OutOfMemoryError


def test_a_failure_after_training_saves_the_model_and_16_bits_lose_nothing_of_an_adapter():
    model, tokenizer = trainers.load(trainers.save_model("base"), dtype=torch.bfloat16)
    trainer = trainers.trainer_for(model, tokenizer, trainers.rows_for(model, tokenizer))
    with pytest.raises(torch.OutOfMemoryError, match="its model is saved in work/model-without-state"):
        clforget.protect(trainer, "lora+failing", plugins=[Failing]).train()
    adapted = model.bert.encoder.layer[0].attention.self.query
    saved = trainers.load("work/model-without-state")[0].bert.encoder.layer[0].attention.self.query.weight
    update = adapted.lora_B.default.weight @ adapted.lora_A.default.weight
    tiny.assert_near(saved - adapted.base_layer.weight.float(), update, 0.05)


class Unusual(transformers.Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), trainers.RATE)

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        self.accelerator.backward(loss / 2, retain_graph=True)
        self.accelerator.backward(loss / 2)
        return loss.detach()


def test_a_subclass_with_its_own_optimiser_and_two_backward_passes_on_a_compiled_model():
    folder, strategy = trainers.save_model("base"), "lora(lr=0.3)+r3f(sigma=0.3)"
    model, tokenizer = trainers.load(folder)
    compiled, rows = torch.compile(model, disable=False, backend="eager"), trainers.rows_for(model, tokenizer)
    with torch.compiler.set_stance("force_eager"):
        trainer = Unusual(compiled, trainers.arguments(remove_unused_columns=False), None, rows, None, tokenizer)
        trainers.watched(trainer, strategy).train()
    assert_same_gradients(trainers.seen(), in_our_loop(folder, strategy)[:2])


def test_a_users_optimiser_gets_a_strategys_module_and_a_callback_may_freeze_weights():
    model, tokenizer = trainers.load(trainers.save_model("base"))

    class Freezing(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            model.bert.embeddings.requires_grad_(False)

    optimizer, rows = torch.optim.SGD(model.parameters(), 0.1), trainers.rows_for(model, tokenizer)
    options = {"processing_class": tokenizer, "callbacks": [Freezing()], "optimizers": (optimizer, None)}
    trainer = transformers.Trainer(model, trainers.arguments(), train_dataset=rows, **options)
    clforget.protect(trainer, "l2sp+coai(projector=True)").train()
    assert [weight.shape for weight in optimizer.param_groups[1]["params"]] == [(16, 16), (16,)]
