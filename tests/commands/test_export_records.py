"""An export is made from what the run recorded. What has changed since then is refused, and none of it is run."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import transformers
from exports import from_card

import clforget
from clforget import UserError

PLUGIN = """
from clforget import Classification, Strategy, hookimpl

class Damped(Strategy):
    name = "damped"

    @hookimpl
    def eval_weights(self, run):
        return {name: 0.5 * weight for name, weight in run.merged_weights().items() if weight.is_floating_point()}

class Own(Classification):
    pass

@hookimpl
def register_strategies(register):
    register(Damped)

@hookimpl
def register_kinds(register):
    register(Own("own", "text"))
"""


def test_a_plugin_may_be_edited_only_in_ways_that_leave_the_model_as_it_was(scenario):
    (plugin := Path("mine.py")).write_text(PLUGIN)
    results = clforget.run(scenario, strategies="damped", plugins=[plugin])
    plugin.write_text(PLUGIN + "# A remark.")
    clforget.export(results, to="same", plugins=[plugin])
    plugin.write_text(PLUGIN.replace("0.5", "0.9"))
    with pytest.raises(UserError, match="other outputs than when it was scored"):
        clforget.export(results, to="other", plugins=[plugin])


def test_the_plugin_of_a_kind_is_among_those_that_an_export_needs(scenario):
    Path("mine.py").write_text(PLUGIN)
    scenario["tasks"] = [scenario["tasks"][0] | {"kind": "own"}]
    results = clforget.run(scenario, strategies="frozen", plugins=["mine.py"])
    assert clforget.export(results, to="model", plugins=results.runs[0].export_plugins).exists()


def test_an_edited_tokenizer_is_not_exported_when_the_runs_copy_is_gone(scenario, bert_folder):
    results = clforget.run(scenario | {"model": str(shutil.copytree(bert_folder, "model"))}, strategies="frozen")
    shutil.rmtree(results.folder / "base")
    clforget.export(results, to="unedited")
    with Path("model/tokenizer.json").open("a") as file:
        file.write("\n")
    with pytest.raises(UserError, match="has changed since the run"):
        clforget.export(results, to="edited")


def test_a_setting_in_the_results_does_not_become_code(tmp_path):
    data = tiny.write_csv(tmp_path / "rows.csv", [(f"{n} in", f"out {n % 2}") for n in range(10)])
    task = {"name": "reply", "kind": "text-generation", "data": {"train": data}, "train": {"epochs": 1}}
    clforget.run({"model": tiny.save_generative_model(tmp_path / "gpt2"), "tasks": [task]}, out="out")
    results = json.loads(Path("out/results.json").read_text())
    results["asking"]["reply"]["decoding"]["no_repeat_ngram"] = "2)\nopen('ran', 'w').close()\ndef _():\n    (0"
    Path("out/results.json").write_text(json.dumps(results))
    with pytest.raises(UserError, match="no_repeat_ngram should be"):
        clforget.export("out", to="model")
    assert not Path("ran").exists()


def test_the_card_gives_the_chat_template_documents_and_variables(tmp_path):
    model = tiny.save_generative_model(tmp_path / "gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{{ tone }}{% for one in documents or [] %}{{ one.text }}{% endfor %}"
        "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(model)
    data = tiny.write_csv(tmp_path / "rows.csv", [(f"{n} in", f"out {n % 2}") for n in range(10)])
    task = {"name": "reply", "kind": "text-generation", "data": {"train": data}, "train": {"epochs": 1}}
    card = from_card(clforget.export(clforget.run({"model": model, "tasks": [task]}), to="model"))
    turns, documents = [{"role": "user", "content": "in"}], [{"text": "read"}]
    right = tokenizer.apply_chat_template(turns, documents=documents, tone="calm", add_generation_prompt=True)
    found = card["prepare"](turns, documents=documents, chat_template_kwargs={"tone": "calm"})
    assert found["input_ids"][0].tolist() == right["input_ids"]
