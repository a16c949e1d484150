import re
from pathlib import Path

import mlflow
import pytest
import tiny
import torch

import clforget
from clforget import UserError
from clforget.commands.tune.space import Space
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.tasks.config import TrainSettings


@pytest.fixture
def small(scenario):
    return scenario | {"probes": [], "defaults": {"limit": {"validation": 8}}, "train": {"epochs": 1, "lr": 3e-3}}


def space_of(text, **asked):
    return Space(StrategySpec.parse(text, Registry().strategies), TrainSettings(lr=3e-4), asked)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("naive", {"train.lr"}),
        ("ewc", {"train.lr", "ewc.strength"}),
        ("lora(rank=4)+ewc(strength=5)", {"lora.lr"}),
        ("frozen", {"train.head_lr"}),
        ("ewc+train(lr=1e-4)", {"ewc.strength"}),
    ],
)
def test_what_is_searched(text, keys):
    assert space_of(text).distributions.keys() == keys


def test_every_built_in_space_holds_its_default_and_gives_a_text_that_runs():
    known = Registry().strategies
    for name in known:
        space = space_of(name)
        assert space.distributions
        written = "vefa(lr=0.017)" if name == "vefa" else name  # its rate goes by the model, so take the range's middle
        assert (
            StrategySpec.parse(space.text(space.defaults), known).options()
            == StrategySpec.parse(written, known).options()
        )


def test_a_search_goes_on_where_it_stopped_and_never_sees_test_rows(small):
    def logged():
        return len(mlflow.search_runs(experiment_names=[f"{small['name']} (tuning)"]))

    (short,) = clforget.tune(small, strategies="naive", trials=2)
    assert logged() == 2
    tiny.write_csv(Path(small["tasks"][0]["data"]["test"]), tiny.text_rows(5, ["b", "a"], 99))
    (longer,) = clforget.tune(small, strategies="naive", trials=3)
    assert logged() == 3 and longer.trials[:2] == short.trials and longer.trials[0][0] == "naive"
    assert longer.score == max(score for _, score in longer.trials)
    assert not list(Path("runs").rglob("*.safetensors"))
    text, score = longer.trials[-1]
    assert clforget.run(small, strategies=text).runs[0].metrics["validation_average"] == score


def test_a_trial_that_diverges_is_passed_over(small):
    small["train"] |= {"optimizer": "sgd", "clip": 0, "epochs": 3}
    (tuned,) = clforget.tune(small, strategies="naive", trials=2, search={"train.lr": [1e30]})
    assert tuned.best == "naive" and tuned.trials[1] == ("naive+train(lr=1e+30)", None)


def test_the_command_prints_what_to_paste_and_run_tunes_first(small, cli):
    del small["defaults"]
    Path("small.yaml").write_text(repr(small))
    done = cli("tune", "small.yaml", "-s", "frozen", "--trials", 2, "--search", "train.head_lr=0.05,0.2")
    assert "5 training rows are held out" in done.err
    assert "To compare them: clforget run small.yaml -s " in done.out
    assert re.search(r"frozen: \d+\.\d% on validation, and \d+\.\d% as written", done.out)
    assert "--set tasks.0.limit.validation=5 --set tasks.1.limit.validation=5" in done.out
    (tuned,) = clforget.tune(small, strategies="vefa", trials=2)
    (run,) = clforget.run(small, strategies="vefa", tune=2).runs
    assert (run.strategy, run.metrics["validation_average"]) == (tuned.best, tuned.score)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"ewc.strength": (1, 2)}, "PART is one of: train, naive"),
        ({"train.rl": (1, 2)}, "unknown option 'rl'"),
        ({"train.lr": (1, 0.1)}, "the lower first"),
        ({"train.epochs": [0]}, "greater than or equal to 1"),
    ],
)
def test_a_bad_search_is_refused(small, search, message):
    with pytest.raises(UserError, match=message):
        clforget.tune(small, search=search)


def test_validation_rows_must_cover_every_task(small):
    data = small["tasks"][0]["data"]
    data["validation"], small["defaults"] = tiny.write_csv(Path("valid.csv"), tiny.text_rows(8, "ab", 99)), {}
    (run,) = clforget.run(small, strategies="frozen").runs
    assert list(run.validation_scores) == ["first"] and "validation_average" not in run.metrics


def test_early_stopping_returns_to_the_best_epoch(bert):
    def learnt(scores, **settings):
        learner, given = tiny.learner_for(bert), iter(scores)
        task = tiny.task_for(bert, schedule="constant", warmup=0, **settings)
        return learner.learn(task, validate=lambda task: next(given)), tiny.joined(tiny.weights_of(learner))

    record, weights = learnt([0.5, 0.7, 0.7, 0.6, 0.9], epochs=9, patience=2)
    assert record.validation == [0.5, 0.7, 0.7, 0.6] and record.examples_seen == 4 * 12
    assert torch.equal(weights, learnt([], epochs=2)[1])


def test_early_stopping_reads_validation_rows_and_needs_them(small):
    (run,) = clforget.run(small, train={"epochs": 4, "patience": 1}).runs
    history = mlflow.MlflowClient().get_metric_history(run.mlflow_run_id, "validation/second")
    assert run.validation_scores["second"] == max(point.value for point in history)
    with pytest.raises(UserError, match="first: patience stops on validation rows"):
        clforget.run(small | {"defaults": {}}, train={"patience": 1})


def test_scores_on_different_scales_are_tuned_by_their_geometric_mean(small):
    small["tasks"][1] |= {"kind": "text-regression", "metrics": ["mae"]}
    for split in small["tasks"][1]["data"].values():
        tiny.write_csv(Path(split), tiny.text_rows(24, [100.0, 900.0], len(split)))
    (tuned,) = clforget.tune(small, strategies="naive", trials=1)
    (run,) = clforget.run(small, strategies="naive").runs
    assert "validation_average" not in run.metrics
    assert tuned.score == pytest.approx((run.validation_scores["first"] / run.validation_scores["second"]) ** 0.5)
