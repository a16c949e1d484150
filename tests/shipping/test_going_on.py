import shutil
from pathlib import Path

import pytest
import tiny

import clforget
from clforget import UserError


def only(scenario, *positions):
    return scenario | {"tasks": [scenario["tasks"][position] for position in positions]}


def test_only_what_is_added_is_trained_and_it_equals_a_run_from_scratch(scenario):
    clforget.run(only(scenario, 0) | {"probes": []}, strategies="ewc", out="kept")
    asked = {"strategies": ["ewc", "vefa"], "seeds": [0, 1]}
    kept, fresh = (clforget.run(scenario, **asked, out=out).runs for out in ("kept", "fresh"))
    assert [run.trained_tasks for run in kept] == [["second"], *[["first", "second"]] * 3]
    assert [run.scores for run in kept] == [run.scores for run in fresh]


@pytest.mark.parametrize(("strategy", "heads"), [("replay", "shared"), ("olora", "per-task"), ("lwf", "per-task")])
def test_going_on_without_the_earlier_training_file(scenario, strategy, heads):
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
        assert "first has no test rows here" in done.err
        (run,) = clforget.Results.load(str(number)).runs
        assert run.trained_tasks == ["second"]
        assert run.scores == {"first": [None] * 3, "second": whole.scores["second"]}


def test_what_cannot_go_on_says_why(scenario, tmp_path):
    clforget.run(only(scenario, 0), strategies="joint", out="earlier")
    other_model = tiny.save_text_model(tmp_path / "other", initializer_range=0.1)
    for keys, arguments, message in [
        ({}, {}, "joint: it needs the rows that first was trained on"),
        ({}, {"strategies": "ewc"}, "goes on with the strategy that it began with"),
        ({}, {"seeds": [3]}, "unknown seed 3"),
        ({}, {"after": "frist"}, "Did you mean 'first'"),
        ({"heads": "shared"}, {}, "trained with heads: per-task"),
        ({"model": other_model}, {}, "has other weights"),
    ]:
        with pytest.raises(UserError, match=message):
            clforget.run(only(scenario, 1) | keys, start="earlier", out="later", **arguments)
