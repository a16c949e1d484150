import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import yaml

import clforget


@pytest.fixture
def file(scenario):
    Path("s.yaml").write_text(yaml.safe_dump(scenario))
    return "s.yaml"


def test_run_prints_the_table_and_keeps_progress_on_stderr(cli, file):
    strategy = "vefa(targets=['query'])"
    done = cli("run", file, "-s", "naive", "-s", strategy, "--seeds", "0, 1", "--out", "o", "--set", "train.epochs=1")
    runs = clforget.Results.load("o").runs
    assert (done.status, len(runs), runs[0].examples_seen) == (0, 4, 48)
    row = next(line for line in done.out.splitlines() if strategy in line).split()
    assert float(row[1].split("±")[0]) == pytest.approx(50 * sum(run.metrics["average"] for run in runs[2:]), abs=0.051)
    assert "2/2 second" in done.err
    assert "2/2 second" not in done.out


def test_check_prints_json_and_warns_on_stderr(cli, file, scenario):
    done = cli("check", file, "--json", "--set", f"tasks.first.data.test={scenario['tasks'][0]['data']['train']}")
    first = json.loads(done.out)["tasks"][0]
    assert {"name": "first", "train": 24, "test": 24, "labels": {"a": 12, "b": 12}}.items() <= first.items()
    assert (done.status, done.err.startswith("warning: first: 24 of 24 test rows")) == (0, True)


def test_paths_are_relative_to_the_scenario_file(cli, scenario):
    Path("study").mkdir()
    Path("study/s.yaml").write_text("model: m\ntasks: [{name: '[bold]t', data: {train: ../first-train.csv}}]")
    assert "[bold]t" in cli("check", "study/s.yaml").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "quikstart"], "Did you mean 'quickstart'"),
        (["run", "s.yaml", "-s", "vefaa"], "Did you mean 'vefa'"),
        (["run", "s.yaml", "--seeds", "0-2"], "such as 0,1,2"),
        (["run", "s.yaml", "--set", "train.epochs"], "KEY=VALUE"),
        (["run", "s.yaml", "--set", "tasks.frist.limit.train=1"], "Did you mean 'first'"),
        (["run", "s.yaml", "--set", "model=./nowhere"], "could not be loaded"),
        (["run", "s.yaml", "--device", "cuda:99"], "no device"),
        (["run", "s.yaml", "--out", "s.yaml"], "Choose another folder"),
        (["check", "s.yaml", "--data-root", "nowhere"], "not a folder"),
        (["new", "scenario", "s"], "File exists"),
    ],
)
def test_a_mistake_exits_with_2_and_a_few_lines(cli, file, arguments, message):
    done = cli(*arguments)
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert len(done.err.splitlines()) <= 3


def test_new_data_gives_each_month_its_own_queues_and_replaces_no_file(cli):
    Path("march.csv").write_text("mine")
    refused = cli("new", "data")
    assert (refused.status, Path("march.csv").read_text(), Path("january.csv").exists()) == (2, "mine", False)

    Path("march.csv").unlink()
    assert cli("new", "data").status == 0
    *months, golden = (pandas.read_csv(f"{name}.csv") for name in ("january", "february", "march", "golden"))
    assert sorted(label for month in months for label in set(month.label)) == sorted(set(golden.label))
    assert pandas.concat([*months, golden]).text.is_unique


def test_list_shows_options_scenarios_and_metrics(cli):
    listed = cli("list").out
    assert all(word in listed for word in ("coai", "strength=10000.0", "class-incremental", "spearman"))


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "clforget", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "check" in done.stdout
    assert "typer" in done.stderr
    assert "torch" not in done.stderr
