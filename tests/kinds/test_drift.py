"""The kind `prompts`, as the probe of a run, an audit and a `Trainer`."""

import json
import math
from pathlib import Path

import chats
import pytest
import tiny
import torch
import transformers

import clforget
from clforget import UserError
from clforget.data.built_in_texts import questions
from clforget.evaluation import predictor
from clforget.tasks.metrics.scales import scale_free
from clforget.tasks.metrics.scores import METRICS


def moved(by, to="tuned"):
    model = chats.load("base")
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += by * torch.randn_like(weight)
    model.save_pretrained(to)
    return to


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_score_is_the_kl_that_plain_transformers_gives(family):
    results = clforget.run(chats.scenario(family, probes=[chats.PROBE]), quiet=True)
    expected, _ = chats.drift("base", clforget.export(results, to="tuned"))
    assert expected > 0.01
    assert results.runs[0].scores["drift"] == pytest.approx([0, expected], rel=1e-3, abs=1e-6)


def test_a_large_vocabulary_can_only_lower_it(monkeypatch):
    scenario = chats.scenario(probes=[chats.PROBE], tasks=[])
    monkeypatch.setattr(predictor, "TOKENS_COMPARED", 200)
    (finding,) = clforget.audit(scenario, tuned=moved(0.05), diagnostics=False).findings
    exact, _ = chats.drift("base", "tuned")
    assert 0.8 * exact < finding.tuned < exact


def test_a_generative_run_gets_it_by_default_and_keeps_its_other_scores():
    scenario = chats.scenario(diagnostics=["layers", "geometry"])
    probed, bare = (
        clforget.run(scenario | keys, out=name, quiet=True) for name, keys in [("a", {}), ("b", {"probes": []})]
    )
    assert (probed.probes, bare.probes) == (["drift"], [])
    assert [probe["name"] for probe in clforget.check(scenario, estimate=False)["probes"]] == ["drift"]
    run, other = probed.runs[0], bare.runs[0]
    assert (run.checkpoints, run.scores["labels"], run.diagnostics) == (
        other.checkpoints,
        other.scores["labels"],
        other.diagnostics,
    )
    assert {name: value for name, value in other.metrics.items() if value is not None}.items() <= run.metrics.items()
    page = clforget.report(probed).read_text()
    (changed,) = [
        own for own in json.loads((probed.folder / run.evidence).read_text())["changes"] if own["name"] == "drift"
    ]
    shown = changed["examples"][0]
    assert shown["text"] in questions()["test"].columns["text"] and shown["before"] != shown["after"]
    assert "But it forgot much of drift" in page and "<h4>drift</h4>" in page


def test_of_two_that_are_level_on_the_task_the_report_takes_the_one_that_has_not_drifted():
    scenario = chats.scenario(probes=[chats.PROBE])
    scenario["tasks"][0] |= {"metrics": ["bleu"]}  # which is 0 for answers of one word
    results = clforget.run(scenario, strategies=["naive+train(lr=3e-2)", "naive+train(lr=1e-6)"], quiet=True)
    rough, gentle = results.runs
    assert (
        rough.scores["drift"][-1] > 0.1 > gentle.scores["drift"][-1]
        and rough.scores["labels"] == gentle.scores["labels"]
    )
    page = clforget.report(results).read_text()
    assert f"<h2>Take {gentle.strategy}" in page and "but it has drifted from the base model" in page


def test_the_questions_halves_share_none():
    test, validation = (set(table.columns["text"]) for table in questions().values())
    assert len(test) == len(validation) == 48 and not test & validation


def test_an_audit_needs_no_scenario(cli):
    chats.scenario()
    asked = questions()["test"].columns["text"]
    ruined = cli("audit", "--base", "base", "--tuned", moved(0.2))
    (finding,) = json.loads(Path("runs/drift-audit/audit.json").read_text())["findings"]
    assert (ruined.status, finding["limit"]) == (1, 0.1)
    assert finding["drop"] == pytest.approx(chats.drift("base", "tuned", asked, 32)[0], rel=0.01)
    assert f"{finding['tuned']:.3f}" in ruined.out and "0.100" in ruined.out
    quick = ("--no-diagnostics", "--set", "probes.0.answer_tokens=4")
    assert cli("audit", "--base", "base", "--tuned", "tuned", "--max-drop", 20, *quick).status == 0
    assert cli("audit", "--base", "base", "--tuned", moved(0.002, "near"), *quick).status == 0


def test_an_audit_says_what_it_lacks(bert_folder):
    with pytest.raises(UserError, match="name the model that was tuned, with --base"):
        clforget.audit(tuned=bert_folder)
    with pytest.raises(UserError, match="writes no text, so an audit needs a scenario"):
        clforget.audit(base=bert_folder, tuned=bert_folder)


def test_added_tokens_are_fine_and_other_tokens_are_refused(bert_folder):
    scenario = chats.scenario(probes=[chats.PROBE], tasks=[])
    model, tokenizer = chats.load("base"), transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["a photo"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained("tuned")
    assert clforget.audit(scenario, tuned="tuned", max_drop=0.02, diagnostics=False).passed
    transformers.AutoTokenizer.from_pretrained(bert_folder).save_pretrained("tuned")
    with pytest.raises(UserError, match="does not read the tokens of"):
        clforget.audit(scenario, tuned="tuned", diagnostics=False)


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "x y"}],
        [{"prompt": "x y"}],
        [{"instruction": "x y", "input": "", "output": "unread"}],
        [{"messages": [{"role": "user", "content": "x y"}, {"role": "assistant", "content": "unread"}]}],
        [{"messages": [{"role": "user", "content": "x y"}]}],
    ],
)
def test_prompts_are_read_from_the_usual_layouts(rows):
    Path("asked.json").write_text(json.dumps(rows))
    scenario = chats.scenario(probes=[chats.PROBE | {"data": {"test": "asked.json"}}])
    assert clforget.check(scenario, estimate=False)["probes"][0]["example"]["prompt"] == "x y"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks": [chats.PROBE | {"data": {"train": "questions.txt"}}]}, "no answers to learn"),
        ({"probes": [chats.PROBE | {"metrics": ["rouge_l"]}]}, "Their metric is kl"),
    ],
)
def test_what_needs_answers_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        clforget.check(chats.scenario(**keys), estimate=False)


def test_the_base_model_is_not_the_trained_one(tmp_path):
    model = tiny.load(tmp_path, "llama")
    learner = tiny.learner_for(model, "naive")
    learner.learn(tiny.task_for(model, kind="text-generation"))
    for found, expected in zip(learner.network.base_model().parameters(), model.backbone.parameters(), strict=True):
        assert torch.equal(found, expected)


def test_an_audit_of_tasks_alone_fails_a_ruined_assistant():
    scenario = chats.scenario()
    clforget.export(clforget.run(scenario | {"probes": []}, quiet=True), to="tuned")
    task, drift = clforget.audit(scenario, tuned="tuned", max_drop=0.02, diagnostics=False).findings
    assert (task.breached, drift.breached, drift.limit) == (False, True, 0.1)


def test_tuning_does_not_prefer_learning_nothing():
    learnt, idle = ([(METRICS["exact_match"], score), (METRICS["kl"], kl)] for score, kl in [(0.95, 0.06), (0, 5e-4)])
    assert scale_free(learnt) == pytest.approx(math.sqrt(0.95 * math.exp(-0.06)))
    assert scale_free(learnt) > scale_free(idle)
