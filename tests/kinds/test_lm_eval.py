"""Probes from lm-evaluation-harness, against the harness itself on the exported model."""

import json
import random
from pathlib import Path

import chats
import lm_eval
import pytest
import torch
import transformers
import yaml
from lm_eval.tasks import TaskManager

import clforget
from clforget import UserError

MEAN = {"aggregation": "mean", "higher_is_better": True}
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc", **MEAN}, {"metric": "acc_norm", **MEAN}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_target": "{{choices[gold]}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3},
        "filter_list": [
            {"name": "word", "filter": [{"function": "regex", "regex_pattern": "(yes|no)"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match", **MEAN}],
    },
}


def task_file(name, seed=0):
    draw = random.Random(seed)
    rows = [
        {"text": f"{question} w{n}", "choices": ["yes", "no", "x y z"], "gold": draw.randrange(3)}
        for n, question in enumerate(chats.QUESTIONS * (2 - seed))
    ]
    data = Path(f"rows-{seed}.json").resolve()
    data.write_text(json.dumps(rows))
    keys = {"task": name, "dataset_path": "json", "test_split": "test", "doc_to_text": "text", **TASKS[name]}
    keys["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(Path("cache").resolve())}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(keys))
    return f"{name}.yaml"


def probe(name, **keys):
    return {"name": name, "data": {"lm_eval": task_file(name)}, **keys}


def harness_on(folder, file, known=None, **options):
    found = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(folder), "dtype": "float32"},
        tasks=[file],
        device="cpu",
        bootstrap_iters=0,
        task_manager=known or TaskManager(include_defaults=False),
        **options,
    )
    results = found["results"][Path(file).stem].items()
    return {
        "lm_eval." + key.removesuffix(",none").replace(",", "."): v
        for key, v in results
        if "," in key and "stderr" not in key
    }


@pytest.mark.parametrize(("family", "names"), [("llama", list(TASKS)), ("t5", ["choices"])])
def test_a_probe_has_the_figure_that_the_harness_gives(family, names):
    scenario = chats.scenario(family, probes=[probe(name) for name in names])
    results = clforget.run(scenario, strategies=["lora(targets='all', lr=0.05)"], quiet=True)
    clforget.export(results, to="tuned")
    for name in names:
        scores = results.runs[0].scores_by_metric[name]
        for position, folder in enumerate(["base", "tuned"]):
            found = {metric: series[position] for metric, series in scores.items()}
            assert found == pytest.approx(harness_on(folder, f"{name}.yaml"), rel=1e-4)
    change = clforget.compare(results).standings[results.runs[0].strategy].estimates["change/choices"]
    assert change.low < change.mean < change.high
    assert "lm_eval.acc" in clforget.report(results).read_text()


def test_an_audit_takes_the_harnesss_options_and_gates_on_it():
    keys = {"fewshot": 2, "chat_template": True, "limit": {"test": 10}}
    scenario = chats.scenario(probes=[probe("last_word", **keys)])
    clforget.export(clforget.run(scenario | {"probes": []}, overrides={"train.lr": 0.2}, quiet=True), to="tuned")
    expected = [
        harness_on(folder, "last_word.yaml", num_fewshot=2, apply_chat_template=True, limit=10)["lm_eval.perplexity"]
        for folder in ("base", "tuned")
    ]
    better, worse = ("base", "tuned") if expected[0] < expected[1] else ("tuned", "base")
    found = clforget.audit(scenario | {"tasks": []}, base=better, tuned=worse, max_drop=0.01, diagnostics=False)
    (finding,) = found.findings
    assert [finding.base, finding.tuned] == pytest.approx(sorted(expected), rel=1e-4)
    assert not found.passed and finding.worse and len(finding.worse) + len(finding.better) == 10


def test_other_data_under_the_same_name_is_scored_again():
    scenario = chats.scenario(probes=[probe("last_word")])
    first = clforget.run(scenario, quiet=True).runs[0]
    assert clforget.run(scenario, quiet=True).runs[0].key == first.key
    task_file("last_word", seed=1)
    second = clforget.run(scenario, quiet=True).runs[0]
    assert not second.trained_tasks and second.scores["last_word"] != first.scores["last_word"]


@pytest.mark.parametrize("by_size", [True, False])
def test_a_group_is_averaged_as_it_says(monkeypatch, by_size):
    tasks = [yaml.safe_load(Path(task_file("choices", n)).read_text()) | {"task": f"part_{n}"} for n in range(2)]
    group = {"group": "both", "task": tasks, "aggregate_metric_list": [{"metric": "acc", "weight_by_size": by_size}]}
    Path("both.yaml").write_text(yaml.safe_dump(group))
    known = TaskManager(include_path=".", include_defaults=False)
    monkeypatch.setattr("clforget.data.harness._manager", lambda **_: known)  # listing its own takes seconds
    scenario = chats.scenario(probes=[{"data": {"lm_eval": "both"}, "limit": {"test": 17}}], tasks=[])
    (finding,) = clforget.audit(scenario, tuned="base", diagnostics=False).findings
    assert finding.tuned == pytest.approx(harness_on("base", "both", known, limit=17)["lm_eval.acc"])
    with pytest.raises(UserError, match="unknown lm-eval task 'boht'.*both"):
        clforget.audit(scenario, tuned="base", overrides={"probes.0.data.lm_eval": "boht"})


def test_a_trainer_logs_it_beside_the_drift():
    scenario = chats.scenario(probes=[probe("last_word"), chats.PROBE])
    arguments = transformers.TrainingArguments(
        "out", max_steps=2, learning_rate=0.02, report_to=[], use_cpu=True, save_strategy="no"
    )
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 16
    trainer = transformers.Trainer(
        chats.load("base"), arguments, train_dataset=rows, callbacks=[clforget.ProbeCallback(scenario)]
    )
    trainer.train()
    trainer.save_model("tuned")
    transformers.AutoTokenizer.from_pretrained("base").save_pretrained("tuned")
    last = [entry for entry in trainer.state.log_history if "score/drift" in entry][-1]
    assert last["score/last_word"] == pytest.approx(
        harness_on("tuned", "last_word.yaml")["lm_eval.perplexity"], rel=1e-4
    )
    assert last["score/drift"] == pytest.approx(chats.drift("base", "tuned")[0], rel=1e-3)


@pytest.mark.parametrize(
    ("group", "keys", "message"),
    [
        ("probes", {"metrics": ["acc_nrom"]}, "acc_norm"),
        ("probes", {"data": {"lm_eval": "absent.yaml"}}, "there is no file"),
        ("probes", {"input": "text"}, "input does not apply"),
        ("probes", {"kind": "multiple-choice"}, "Remove kind"),
        ("probes", {"limit": {"validation": 24}}, "takes all 24 examples"),
        ("tasks", {}, "List it under probes"),
        ("references", {}, "List it under probes"),
    ],
)
def test_a_mistake_is_named(group, keys, message):
    with pytest.raises(UserError, match=message):
        clforget.check(chats.scenario(**{group: [probe("choices", **keys)]}), estimate=False)


def test_a_head_that_is_not_tied_stays_as_it_is():
    scenario = chats.scenario("t5", probes=[probe("choices", limit={"test": 2}), chats.PROBE], tasks=[])
    model = chats.load("base")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained("base")
    assert clforget.audit(scenario, tuned="base", diagnostics=False).findings[1].tuned < 1e-5
