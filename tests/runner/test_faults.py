import json
import socket
import time
from pathlib import Path

import pytest
import tiny
from huggingface_hub import constants
from mlflow import MlflowClient
from outcomes import assert_logged, runs_in, scores, written
from processes import Command

import clforget
from clforget import Results, RunsFailed, Strategy, UserError, hookimpl
from clforget.reporting.formatting import MISSING
from clforget.reporting.terminal import results_tables
from clforget.utils import hub

FAULTY = """\
import torch
from clforget import Strategy, hookimpl

class Faulty(Strategy):
    name = "faulty"
    selects_weights = True
    how: str = "late"

    @hookimpl
    def adapt_model(self):
        assert self.how != "early", "too soon"

    @hookimpl
    def after_update(self, step):
        if step.task.name == "second":
            torch.empty(2**50) if self.how == "greedy" else {}["nothing"]

@hookimpl
def register_strategies(register):
    register(Faulty)
"""
CAUSES = {
    "naive+train(lr=1e30, clip=0)": "training diverged",
    "faulty": "KeyError: 'nothing'. This was raised in after_update of the strategy faulty.",
    "faulty(how='early')": "AssertionError: too soon",
    "faulty(how='greedy')": "out of memory",
}


def test_a_fault_fails_its_own_run_and_no_other(scenario, store, cli):
    Path("faulty.py").write_text(FAULTY)
    strategies = [word for text in [*CAUSES, "vefa"] for word in ("-s", text)]
    done = cli("run", written(scenario), "--plugin", "faulty.py", "--out", "out", *strategies)
    assert (done.status, "4 of 5 runs failed" in done.err, "Traceback" in done.err) == (1, True, False)
    assert "vefa" in done.out

    results, client = Results.load("out"), MlflowClient(store)
    assert_logged(client, *results.runs)
    logged = {run.data.params["strategy"]: run for run in runs_in(client, scenario["name"])}
    for failed, (strategy, cause) in zip(results.failed, CAUSES.items(), strict=True):
        assert (failed["strategy"], logged[strategy].info.status) == (strategy, "FAILED")
        assert all(cause in text for text in (failed["cause"], logged[strategy].data.tags["clforget.cause"], done.err))
    assert 'faulty.py", line 16' in Path("out/failures/faulty.txt").read_text()
    assert "vefa" in clforget.report("out").read_text()


def test_from_python_the_error_carries_the_runs_that_finished(scenario):
    with pytest.raises(RunsFailed, match="1 of 2 runs failed") as caught:
        clforget.run(scenario, strategies=["naive+train(lr=1e30, clip=0)", "frozen"])
    assert [run.strategy for run in caught.value.results.runs] == ["frozen"]


@pytest.mark.plots
def test_runs_that_fail_in_different_orders_are_not_set_against_each_other(scenario):
    class Picky(Strategy):
        name = "picky"
        shuns: str = ""

        @hookimpl
        def before_task(self, task):
            assert task.name != self.shuns

    strategies = ["picky(shuns='first')", "picky(shuns='second')"]
    with pytest.raises(RunsFailed) as caught:
        clforget.run(scenario | {"independent": True, "probes": []}, strategies=strategies, plugins=[Picky])
    results = caught.value.results
    assert [standing.differences for standing in clforget.compare(results).standings.values()] == [{}]
    (table,) = [table for table in results_tables(results) if "Scores at the end" in table.title]
    columns = {str(column.header): list(column.cells) for column in table.columns}
    assert (columns[strategies[0]][0], columns[strategies[1]][1]) == (MISSING, MISSING)
    assert clforget.report(results).exists()


def test_eight_processes_start_at_once_on_a_new_store_and_pairs_of_them_on_one_folder(scenario):
    scenario |= {"tasks": scenario["tasks"][:1], "probes": []}
    uri, file = f"sqlite:///{Path('new.db').resolve()}", written(scenario)
    commands = [Command("run", file, "--out", f"out-{n // 2}", MLFLOW_TRACKING_URI=uri) for n in range(8)]
    assert [command.wait() for command in commands] == [0] * 8, [command.output for command in commands]
    assert any("another command is at work" in command.output for command in commands)
    assert sum("from its checkpoint" in command.output for command in commands) == 4
    folders, client = [Results.load(f"out-{n}") for n in range(4)], MlflowClient(uri)
    assert len(runs_in(client, scenario["name"])) == 4
    for results in folders:
        assert scores(results) == scores(folders[0])
        assert_logged(client, results.runs[0])


@pytest.mark.parametrize("listening", [False, True], ids=["refuses", "is silent"])
def test_a_hub_that_cannot_be_reached_gets_a_quick_message(scenario, monkeypatch, listening):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{held.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "SECONDS_TO_ANSWER", 0.3)
        clforget.check(scenario)  # the imports are not what is timed
        with pytest.raises(UserError, match="the hub at 127.0.0.1 cannot be reached.*name a folder with a copy"):
            clforget.run(scenario | {"model": "some/model"})
        started = time.monotonic()
        with pytest.raises(UserError, match="the hub at 127.0.0.1 cannot be reached.*--data-root"):
            clforget.check(scenario | {"tasks": [{"data": {"hub": "some/rows"}}]})
    assert time.monotonic() - started < 10
    assert constants.HF_HUB_OFFLINE is False


def test_a_models_own_code_runs_only_with_the_flag(scenario, cli, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").resolve()))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    folder = Path(tiny.save_generative_model(Path("custom"), "gpt2"))
    (folder / "custom.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\nopen('ran', 'w').close()\n"
        "class Config(GPT2Config):\n    model_type = 'homemade'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "homemade", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    file = written(scenario | {"model": "custom", "tasks": scenario["tasks"][:1], "probes": []})
    refused = cli("run", file)
    assert (cli("check", file).status, refused.status, "--trust-remote-code" in refused.err) == (0, 2, True)
    assert not Path("ran").exists()
    assert cli("run", file, "--trust-remote-code").status == 0
    assert Path("ran").exists()
