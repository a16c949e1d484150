"""The tutorial's own steps are run with the docs' examples."""

from pathlib import Path

import pytest
from mlflow import MlflowClient

import clforget


@pytest.mark.parametrize("name", ["tether", "step", "my_idea2"])
def test_a_new_plugin_joins_lora_and_logs_its_term(name, scenario, store):
    module = clforget.new_plugin(name) / f"clforget_{name}.py"
    (run,) = clforget.run(scenario, strategies=f"lora+{name}", plugins=[module]).runs
    terms = [point.value for point in MlflowClient(store).get_metric_history(run.mlflow_run_id, f"loss/{name}")]
    assert len(terms) == 12
    assert max(terms) > 0


@pytest.mark.parametrize("name", ["ewc", "train", "task", "My-Idea", "class", "../up", "mine_", "there"])
def test_a_name_that_cannot_work_is_refused_and_nothing_is_written(name, cli):
    Path("there").mkdir()
    done = cli("new", "plugin", name)
    assert (done.status, len(done.err.splitlines())) == (2, 1)
    assert list(Path().rglob("*")) == [Path("there")]
