"""Nothing that a folder holds is lost: neither finished runs, nor the user's own files."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from outcomes import written

import clforget
from clforget import Results, Strategy, UserError, hookimpl
from clforget.training.learner import Learner


class Mine(Strategy):
    name = "mine"


class Failing(Strategy):
    name = "failing"

    @hookimpl
    def before_task(self):
        raise RuntimeError("no")


def listed(file="out"):
    return [(run.strategy, run.seed) for run in Results.load(file).runs]


def only(scenario, *positions):
    return scenario | {"tasks": [scenario["tasks"][position] for position in positions]}


def test_a_further_strategy_joins_those_that_are_there(scenario):
    first = clforget.run(scenario, strategies=["mine", "vefa"], plugins=[Mine], out="out")
    clforget.report("out")
    (asked,) = clforget.run(scenario, strategies="lora", out="out").runs
    assert asked.strategy == "lora"
    assert listed() == [("mine", 0), ("vefa", 0), ("lora", 0)]
    assert [run.scores for run in Results.load("out").runs[:2]] == [run.scores for run in first.runs]
    assert not Path("out/report.html").exists() and not list(Path("out").glob("results-*"))
    assert "vefa" in clforget.report("out").read_text()
    assert (clforget.export("out", strategy="vefa", to="model") / "config.json").exists()
    assert clforget.run(scenario, strategies="vefa", start="out", out="later").runs[0].trained_tasks == []


def test_earlier_runs_are_scored_on_a_new_probe(scenario):
    clforget.run(scenario | {"probes": []}, strategies="vefa", out="out")
    clforget.run(scenario, strategies="frozen", out="out")
    vefa, _ = Results.load("out").runs
    assert vefa.trained_tasks == [] and None not in vefa.scores["probe"]


def test_superseded_runs_stay_usable_and_come_back_with_their_scenario(scenario):
    (earlier,) = clforget.run(scenario, strategies="vefa", out="out").runs
    clforget.run(scenario, strategies="frozen", overrides={"train.epochs": 1}, out="out")
    assert listed() == [("frozen", 0)]
    assert Results.load("out/results-1.json").runs[0].scores == earlier.scores
    assert (clforget.export("out/results-1.json", to="model") / "config.json").exists()
    clforget.run(scenario, strategies="frozen", out="out")
    assert sorted(listed()) == [("frozen", 0), ("vefa", 0)]
    assert [file.name for file in Path("out").glob("results-*")] == ["results-2.json"]


def test_a_failure_is_remembered_until_it_is_tried_again(scenario):
    with pytest.raises(clforget.RunsFailed):
        clforget.run(scenario, strategies=["frozen", "failing"], plugins=[Failing], out="out")
    assert clforget.run(scenario, strategies="vefa", out="out").failed == []
    results = Results.load("out")
    assert ([own["strategy"] for own in results.failed], results.planned_runs) == (["failing"], 3)


def test_failures_count_also_if_nothing_finished_beside_them(scenario):
    with pytest.raises(clforget.RunsFailed):
        clforget.run(scenario, strategies="failing", seeds=[0, 1], plugins=[Failing], out="out")
    assert not Path("out/results.json").exists()
    clforget.run(scenario, strategies="frozen", out="out")
    assert [(own["strategy"], own["seed"]) for own in Results.load("out").failed] == [("failing", 0), ("failing", 1)]


def test_a_command_that_would_forget_learnt_tasks_is_refused(scenario):
    clforget.run(only(scenario, 0), strategies=["frozen", "vefa"], out="jan")
    for strategy in ("frozen", "vefa"):
        clforget.run(only(scenario, 1), strategies=strategy, start="jan", out="feb")
    shutil.rmtree("jan")
    with pytest.raises(UserError, match="learnt first, and this command would not.*--from feb"):
        clforget.run(only(scenario, 1), strategies="frozen", out="feb")
    assert [run.order for run in Results.load("feb").runs] == [["first", "second"]] * 2
    clforget.run(only(scenario, 1), strategies="frozen", out="feb", overwrite=True)
    assert [run.order for run in Results.load("feb").runs] == [["second"]]


def test_another_scenario_of_the_same_name_is_refused(scenario):
    one, other = (scenario | {"tasks": [task | {"name": "same"}]} for task in scenario["tasks"])
    clforget.run(written(one, "one.yaml"), strategies="frozen", out="out")
    clforget.run(other, strategies="frozen", out="elsewhere")
    before = Path("out/results.json").read_text()
    for arguments in ({}, {"start": "elsewhere"}):
        with pytest.raises(UserError, match="another scenario"):
            clforget.run(written(other, "other.yaml"), strategies="frozen", out="out", **arguments)
    assert Path("out/results.json").read_text() == before
    assert (
        clforget.run(written(other, "one.yaml"), strategies="frozen", out="out").runs[0].scores["same"][-1] is not None
    )


@pytest.mark.parametrize("name", ["results.json", "retention.png"])
def test_a_users_file_is_not_replaced(scenario, name):
    Path(name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=f"{name} is not clforget's"):
        clforget.run(scenario, out=".")
    assert Path(name).read_text() == '{"mine": 1}' and not Path("checkpoints").exists()


def test_a_users_files_of_other_names_of_ours_stay(scenario):
    files = [
        Path(name) for name in ("report.html", "table.csv", "samples.html", "failures/frozen.txt", "results-1.json")
    ]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    for epochs in (1, 2):
        clforget.run(scenario, strategies="frozen", train={"epochs": epochs}, out=".")
    assert [file.read_text() for file in files] == ["mine"] * len(files)


def test_a_folder_that_is_deleted_meanwhile_is_an_error(scenario):
    class Deleting(Strategy):
        name = "deleting"

        @hookimpl
        def before_task(self, task):
            if task.name == "second":
                shutil.rmtree("out", ignore_errors=True)

    with pytest.raises(UserError, match="out was deleted or moved"):
        clforget.run(scenario, strategies="deleting", plugins=[Deleting], out="out")


def test_resumed_knows_the_rows_of_a_file_that_is_gone(scenario):
    clforget.run(only(scenario, 0), strategies="frozen", out="jan")
    trained_on = tiny.text_rows(24, ["a", "b"], 25)[:5]
    Path(scenario["tasks"][0]["data"]["train"]).unlink()
    rows = [(text, "c") for text, _ in trained_on] + tiny.text_rows(6, ["c", "d", "e"], 99)
    tiny.write_csv(Path(scenario["tasks"][1]["data"]["test"]), rows)
    data = clforget.run(only(scenario, 1), start="jan", out="feb").data["second"]
    assert (data["test"], data["leaked"]) == (6, 5)


def test_resumed_reads_with_the_tokenizer_that_the_run_had(scenario, bert_folder):
    scenario["model"] = str(shutil.copytree(bert_folder, "base"))
    (whole,) = clforget.run(scenario, strategies="vefa", out="whole").runs
    clforget.run(only(scenario, 0), strategies="vefa", out="jan")
    tokenizer = json.loads(Path("base/tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["w0"], words["w5"] = words["w5"], words["w0"]
    Path("base/tokenizer.json").write_text(json.dumps(tokenizer))
    (run,) = clforget.run(scenario, start="jan", out="feb").runs
    assert (run.checkpoints, run.scores) == (whole.checkpoints, whole.scores)


def test_a_plugin_does_not_stand_in_for_the_built_in_strategy_of_its_name(scenario):
    class Vefa(Strategy):
        name = "frozen"

    (theirs,) = clforget.run(only(scenario, 0), strategies="frozen", plugins=[Vefa], out="jan").runs
    assert theirs.origins == {"frozen": "Python"} and theirs.trainable_parameters
    with pytest.raises(UserError, match="frozen was from Python, and here it is built in"):
        clforget.run(scenario, start="jan", out="feb")


def with_a_failed_seed(scenario, monkeypatch, out):
    """Seed 0 of frozen finishes, and seed 1 fails."""
    clforget.run(scenario, strategies="frozen", out=out)
    with monkeypatch.context() as patch, pytest.raises(clforget.RunsFailed):
        patch.setattr(Learner, "learn", lambda *arguments: 1 / 0)
        clforget.run(scenario, strategies="frozen", seeds=[1], out=out)


def test_a_failure_counts_in_the_runs_that_go_on_and_returns_with_its_scenario(scenario, monkeypatch):
    with_a_failed_seed(only(scenario, 0), monkeypatch, "jan")
    returned = clforget.run(scenario, start="jan", out="feb")
    for epochs in (1, 2):
        clforget.run(only(scenario, 0), strategies="vefa", train={"epochs": epochs}, out="jan")
    for results, planned in ((returned, 2), (Results.load("feb"), 2), (Results.load("jan"), 3)):
        assert [(own["strategy"], own["seed"]) for own in results.failed] == [("frozen", 1)]
        assert results.planned_runs == planned


def test_runs_whose_checkpoints_were_deleted_stay_in_the_comparison(scenario):
    (earlier,) = clforget.run(scenario, strategies="frozen", out="out").runs
    shutil.rmtree("out/checkpoints")
    with pytest.raises(clforget.RunsFailed):
        clforget.run(scenario, strategies="failing", plugins=[Failing], out="out")
    assert Results.load("out").tasks == ["first", "second"]
    clforget.run(scenario, strategies="vefa", out="out")
    results = Results.load("out")
    assert (listed(), results.runs[0].scores) == ([("frozen", 0), ("vefa", 0)], earlier.scores)
    assert len(results.failed) == 1 and "frozen" in clforget.compare(results).standings


def test_runs_that_go_on_one_by_one_add_up_unless_the_settings_differ(scenario):
    scenario["pretraining"] = [{**scenario["probes"].pop(), "name": "general"}]
    clforget.run(only(scenario, 0), strategies=["frozen", "vefa"], out="jan")
    for strategy in ("frozen", "vefa"):
        clforget.run(scenario, strategies=strategy, start="jan", out="feb")
    assert listed("feb") == [("frozen", 0), ("vefa", 0)]
    (run,) = clforget.run(scenario, strategies="vefa", overrides={"train.epochs": 1}, start="jan", out="feb").runs
    assert listed("feb") == [("vefa", 0)]
    assert (run.options["train"]["epochs"], run.options["train"]["tasks"]) == (2, {"second": {"epochs": 1}})
    with pytest.raises(UserError, match=r"unknown strategy 'frozen'.*results-1\.json"):
        clforget.export("feb", strategy="frozen", to="model")


def test_scores_that_cannot_be_had_again_stay_listed(scenario):
    (earlier,) = clforget.run(only(scenario, 0), strategies="frozen", out="out").runs
    clforget.run(only(scenario, 1), start="out", out="out")
    assert Results.load("out/results-1.json").runs[0].scores == earlier.scores


def test_a_task_that_no_run_would_go_on_to_is_refused(scenario):
    clforget.run(only(scenario, 0) | {"independent": True}, strategies="frozen", out="jan")
    with pytest.raises(UserError, match="no run would learn second"):
        clforget.run(scenario | {"independent": True}, start="jan", out="feb")


def test_a_users_plot_beside_our_results_stays(scenario):
    (plot := Path("diagnostics/layers.png")).parent.mkdir()
    plot.write_text("mine")
    with pytest.raises(UserError, match=r"layers\.png is not clforget's"):
        clforget.run(only(scenario, 0) | {"diagnostics": ["layers"]}, strategies="naive", out=".")
    assert plot.read_text() == "mine"
