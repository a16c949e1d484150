import re
import shutil
from pathlib import Path

import pytest
import tiny

import clforget
from clforget import UserError


def only(scenario, *positions):
    return scenario | {"tasks": [scenario["tasks"][position] for position in positions]}


@pytest.mark.parametrize(("strategy", "heads"), [("replay", "shared"), ("olora", "per-task"), ("lwf", "per-task")])
def test_resumed_without_the_earlier_training_file(scenario, strategy, heads):
    scenario["heads"] = heads
    (whole,) = clforget.run(scenario, strategies=strategy, out="whole").runs
    clforget.run(only(scenario, 0), strategies=strategy, out="earlier")
    Path(scenario["tasks"][0]["data"]["train"]).unlink()
    (run,) = clforget.run(scenario, start="earlier", out="later").runs
    assert run.trained_tasks == ["second"] and run.scores == whole.scores
    weights = [Path(out, "checkpoints", run.checkpoints[-1], "weights.safetensors") for out in ("whole", "later")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    shutil.rmtree("earlier")
    assert (clforget.export("later", task="first", to="model") / "config.json").exists()


def test_a_scenario_of_the_new_task_alone_from_a_chosen_checkpoint(scenario, cli):
    scenario["pretraining"] = [{**scenario["probes"].pop(), "name": "general"}]
    (whole,) = clforget.run(scenario, strategies="ewc", out="whole").runs
    Path(scenario["pretraining"][0]["data"]["train"]).unlink()
    Path("next.yaml").write_text(repr(only(scenario, 1)))
    for number, start in enumerate([["whole", "--after", "first"], [f"whole/checkpoints/{whole.checkpoints[0]}"]]):
        done = cli("run", "next.yaml", "--from", *start, "--out", number)
        assert done.status == 0
        (run,) = clforget.Results.load(str(number)).runs
        assert run.trained_tasks == ["second"]
        earlier = [None, None] if number else whole.scores["first"][:2]  # a checkpoint alone lists no scores
        assert run.scores == {"first": [*earlier, None], "second": whole.scores["second"]}
        assert run.metrics["average"] is None and run.metrics["forgetting"] is None


def test_scores_outlive_their_files_month_after_month(scenario, cli):
    scenario["heads"], scenario["probes"] = "shared", []
    (first,) = clforget.run(only(scenario, 0), strategies="frozen", out="first").runs
    clforget.report(clforget.run(only(scenario, 1), start="first", out="later"))
    third = scenario | {"tasks": [scenario["tasks"][0] | {"name": "third"}]}
    Path("third.yaml").write_text(repr(third))
    done = cli("run", "third.yaml", "--from", "later", "--out", "later")
    assert "The report no longer fits the runs, and was removed" in done.err
    (run,) = clforget.Results.load("later").runs
    assert run.scores["first"] == [*first.scores["first"], None, None] and run.scores["second"][2] is not None
    assert re.search(rf"frozen +{100 * run.scores['third'][-1]:.1f}±", done.out) and "–" not in done.out
    card = (clforget.export("later", to="model") / "README.md").read_text()
    assert f"| first | accuracy (%) | {100 * first.scores['first'][1]:.1f} | – | – |" in card


def test_what_cannot_go_on_says_why(scenario, tmp_path):
    clforget.run(only(scenario, 0), strategies="joint", out="earlier")
    other_model = tiny.save_text_model(tmp_path / "other", initializer_range=0.1)
    for keys, arguments, message in [
        ({}, {}, "joint: it needs the rows that first was trained on"),
        ({}, {"strategies": "ewc"}, "resumes with the strategy that it began with"),
        ({}, {"seeds": [3]}, "unknown seed 3"),
        ({}, {"after": "frist"}, "Did you mean 'first'"),
        ({"heads": "shared"}, {}, "trained with heads: per-task"),
        ({"model": other_model}, {}, "has other weights"),
    ]:
        with pytest.raises(UserError, match=message):
            clforget.run(only(scenario, 1) | keys, start="earlier", out="later", **arguments)


def test_resumed_in_the_same_folder_loses_no_run(scenario):
    clforget.run(only(scenario, 0), strategies=["frozen", "joint"], out="out")
    with pytest.raises(UserError, match="would lose the runs that do not resume"):
        clforget.run(scenario, strategies="frozen", start="out", out="out")
    with pytest.raises(UserError, match="it needs the rows"):
        clforget.run(only(scenario, 1), start="out", out="out")
    assert [run.order for run in clforget.Results.load("out").runs] == [["first"]] * 2
    clforget.run(scenario, start="out", out="out")
    assert [run.order for run in clforget.Results.load("out").runs] == [["first", "second"]] * 2


def test_rows_held_out_of_a_file_that_has_grown_are_not_scored(scenario):
    del scenario["tasks"][0]["data"]["test"]
    (earlier,) = clforget.run(only(scenario, 0), strategies="frozen", out="out").runs
    tiny.write_csv(Path(scenario["tasks"][0]["data"]["train"]), tiny.text_rows(40, ["a", "b"], 25))
    assert clforget.run(scenario, start="out").runs[0].scores["first"] == [*earlier.scores["first"], None]


def test_a_tuned_run_goes_on_by_its_name_with_the_same_rows(scenario):
    (tuned,) = clforget.run(only(scenario, 0), strategies="joint", tune=2, out="out").runs
    (run,) = clforget.run(scenario, strategies="joint", start="out").select("joint")
    assert (run.strategy, run.tuned_from, run.trained_tasks) == (tuned.strategy, "joint", ["second"])
