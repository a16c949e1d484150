"""`clforget repair`: each repair against its formula or PEFT, and the search as a user runs it."""

import json
from pathlib import Path

import chats
import peft
import pytest
import tiny
import torch
import transformers
from peft.tuners.lora.intruders import reduce_intruder_dimension
from peft.utils.merge_utils import magnitude_based_pruning
from safetensors.torch import load_file

import clforget
from clforget import UserError
from clforget.commands.repair.weights import FineTune
from clforget.models.hf.causal_lm import CausalModel
from clforget.models.network import Network


def repaired(base, tuned, name):
    fine_tune, network = FineTune(base, tuned, with_head=True), Network(tuned, tiny.CPU)
    methods = {f"{method.family} {method.setting}".strip(): method for method in fine_tune.methods(tiny.CPU)}
    fine_tune.apply(methods["WiSE-FT α = 0.2"], network)  # which must leave no trace
    fine_tune.apply(methods[name], network)
    return network


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("as tuned", lambda _, tau: tau),
        ("WiSE-FT α = 0.6", lambda _, tau: 0.6 * tau),
        ("LiNeS α = 0.25", lambda name, tau: (0.625 if ".1." in name else 1 if ".2." in name else 0.25) * tau),
        ("trimming keeps a fifth", lambda _, tau: magnitude_based_pruning(tau, 0.2)),
    ],
)
def test_a_repair_is_its_formula(name, formula):
    base, tuned = (tiny.load(Path(folder), "llama", num_hidden_layers=3) for folder in ("base", "tuned"))
    for weight in tuned.backbone.parameters():
        weight.data += torch.randn_like(weight)
    before, after = base.backbone.state_dict(), tuned.backbone.state_dict()
    for key, found in repaired(base, tuned, name).backbone.state_dict().items():
        torch.testing.assert_close(found, before[key] + formula(key, after[key] - before[key]))


@pytest.mark.parametrize(("family", "layer"), [("llama", "up_proj"), ("gpt2", "c_fc")])
def test_intruders_are_reduced_as_peft_does(family, layer):
    base = tiny.load(Path("base"), family, hidden_size=128, **({"intermediate_size": 128} if family == "llama" else {}))
    config = peft.LoraConfig(
        r=1, lora_alpha=100, target_modules=[layer], init_lora_weights=False, fan_in_fan_out=family == "gpt2"
    )
    adapted = peft.get_peft_model(chats.load("base"), config)
    adapted.save_pretrained("adapter")
    tuned = CausalModel.load("adapter", tokenizer=base.tokenizer)
    reduce_intruder_dimension(adapted, logging_sink=None)
    found = repaired(base, tuned, "intruder reduction × 0.75").backbone
    for path, theirs in adapted.base_model.model.named_modules():
        if path.endswith(layer):
            ours, before = found.get_submodule(path).weight, theirs.get_base_layer().weight
            assert not torch.allclose(ours, tuned.backbone.get_submodule(path).weight)
            # PEFT ends by cutting the update back to the adapter's rank.
            U, S, V = torch.linalg.svd(ours - before, full_matrices=False)
            tiny.assert_near(U[:, :1] * S[0] @ V[:1], theirs.get_delta_weight("intruder_reduced"), 1e-3)


def test_a_heads_outputs_go_back_by_their_labels():
    base = tiny.load(Path("base"), labels=["a", "b"])
    tuned = tiny.load(Path("tuned"), labels=["new", "b", "a"])
    before, after = (model.pretrained_head.blocks[0].weight for model in (base, tuned))
    found = repaired(base, tuned, "WiSE-FT α = 0.6").head("shared").blocks[0].weight
    torch.testing.assert_close(
        found, torch.stack([after[0], before[1].lerp(after[1], 0.6), before[0].lerp(after[2], 0.6)])
    )


@pytest.fixture
def ruined():
    scenario = chats.scenario(probes=[chats.PROBE])
    clforget.export(clforget.run(scenario, overrides={"train.lr": 0.02}, quiet=True), to="tuned")
    Path("chat.yaml").write_text(json.dumps(scenario))
    return scenario


def test_it_writes_the_best_model_that_passes(ruined, cli):
    whole = chats.drift("base", "tuned")[0]
    arguments = [
        "repair",
        "chat.yaml",
        "--base",
        "base",
        "--tuned",
        "tuned",
        "--to",
        "fixed",
        "--max-drop",
        whole * 0.8,
    ]
    done = cli(*arguments, "--max-task-drop", 0.99)
    found = json.loads(Path("runs/chat-repair/repair.json").read_text())
    candidates = {", ".join(filter(None, [own["family"], own["setting"]])): own for own in found["candidates"]}
    assert done.status == 0 and f"Wrote fixed: {found['chosen']}" in done.out
    assert {own["family"] for own in candidates.values()} >= {
        "as tuned",
        "WiSE-FT",
        "LiNeS",
        "trimming",
        "distillation",
    }
    assert not candidates["as tuned"]["passed"]
    assert candidates["distillation"]["findings"][1]["tuned"] < candidates["as tuned"]["findings"][1]["tuned"]
    perplexities = {name: own["findings"][0]["tuned"] for name, own in candidates.items() if own["passed"]}
    assert len(perplexities) > 1 and found["chosen"] == min(perplexities, key=perplexities.get)
    # The two halves of the rows are apart, and together give what plain transformers does.
    halves = [own["findings"][1]["tuned"] for own in (candidates[found["chosen"]], found["tested"][1])]
    assert halves[0] != halves[1]
    assert min(halves) < chats.drift("base", "fixed")[0] < max(halves)
    assert transformers.AutoTokenizer.from_pretrained("fixed").chat_template == tiny.CHAT_TEMPLATE
    assert Path("runs/chat-repair/repair.png").stat().st_size > 5000
    assert str(Path.cwd()) not in "".join(file.read_text() for file in Path("fixed").glob("*.[jm][sd]*"))


def test_it_says_when_none_passes(ruined, cli):
    only_test_rows = ("--set", "tasks.0.data={test: test.csv}")
    done = cli("repair", "chat.yaml", "--tuned", "tuned", "--to", "fixed", "--max-drop", 0, *only_test_rows)
    assert done.status == 1 and "No repair keeps" in done.out and "distillation" not in done.out
    assert not Path("fixed").exists()
    for keys, message in [
        ({"to": "tuned", "overwrite": True}, "holds a model that the repair starts from"),
        ({"tuned": "base"}, "nothing to repair"),
        ({"max_task_drop": 5}, "a share such as 0.05"),
        ({"overrides": {"probes": []}}, "needs probes"),
        ({"tuned": tiny.save_generative_model(Path("wide"), "llama", hidden_size=32)}, "was not tuned from"),
    ]:
        with pytest.raises(UserError, match=message):
            clforget.repair(ruined, **{"tuned": "tuned", "to": "fixed", **keys})


def test_a_classifier_loads_in_a_plain_pipeline(scenario):
    scenario["tasks"] = scenario["tasks"][:1]
    clforget.export(clforget.run(scenario, overrides={"train.epochs": 6}, quiet=True), to="tuned")
    found = clforget.repair(scenario, tuned="tuned", to="fixed", max_drop=0.9, max_task_drop=0.9)
    chosen = next(own for own in found.candidates if own.name == found.chosen)
    assert all(own.drop("task") >= chosen.drop("task") for own in found.candidates)
    assert load_file("fixed/model.safetensors").keys() == load_file("tuned/model.safetensors").keys()
    rows = dict(tiny.text_rows(12, ["a", "b"], 13))
    answers = transformers.pipeline("text-classification", "fixed")(list(rows))
    accuracy = sum(answer["label"] == label for answer, label in zip(answers, rows.values(), strict=True)) / 12
    assert accuracy == pytest.approx((chosen.findings[0].tuned + found.tested[1].findings[0].tuned) / 2)


def test_an_image_classifier_keeps_its_processor(dinov2_folder):
    digits = {"kind": "image-classification", "limit": {"train": 24, "test": 12}}
    scenario = {
        "model": dinov2_folder,
        "tasks": [{"name": "digits", "data": {"builtin": "digits"}, **digits}],
        "probes": [{"name": "shapes", "data": {"builtin": "shapes"}, **digits}],
    }
    clforget.export(clforget.run(scenario, overrides={"train.lr": 0.01}, quiet=True), to="tuned")
    assert clforget.repair(scenario, tuned="tuned", to="fixed", max_drop=0.9, max_task_drop=0.9).chosen
    assert transformers.pipeline("image-classification", "fixed").model.config.num_labels == 10
