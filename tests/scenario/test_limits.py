"""Whatever is written gets a result or a message, soon, and runs no code."""

import copy
import csv
import json
import time
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name
from test_file import GOOD

import clforget
from clforget import UserError
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.scenario.data_schema import DataConfig
from clforget.scenario.loader import load_scenario, parse_yaml
from clforget.scenario.schema import Scenario
from clforget.scenario.task_schema import TaskConfig
from clforget.tracking.atomic_io import safe_name
from clforget.tracking.mlflow.outbox import _key

KNOWN = Registry()
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def spliced(pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


@settings(seeded, max_examples=300)
@given(
    spliced(
        ["lora", "ewc", "train", "(", "(rank=", "(lr=", ")", "+", ",", "[", "]", "'", "-", "4", "1e999", "**", "\0"]
    )
)
def test_any_strategy_text_is_read_or_refused(text):
    try:
        spec = StrategySpec.parse(text, KNOWN.strategies)
    except UserError as error:
        assert str(error).startswith("strategy ")
    else:
        assert StrategySpec.parse(f" {text} ", KNOWN.strategies).fingerprint() == spec.fingerprint()


KEYS = st.sampled_from([*Scenario.model_fields, *TaskConfig.model_fields, *DataConfig.model_fields, "classes", "lr"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | KEYS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=4
)
BASE = yaml.safe_load(GOOD)


@settings(seeded, max_examples=300)
@given(st.sampled_from(["", "tasks.0.", "tasks.0.data.", "defaults.", "train.", "tasks.0.cut."]), KEYS, VALUES)
def test_any_value_under_any_key_is_read_or_refused(place, key, value):
    given_keys = copy.deepcopy(BASE)
    with suppress(UserError):
        assert load_scenario(given_keys, {place + key: value}, KNOWN).tasks
    assert given_keys == BASE


@settings(seeded, max_examples=300)
@given(
    st.integers(0, len(GOOD)), spliced(["&a ", "*a", "<<: ", "!!int ", "!!set ", "? ", "[", "{", "}", ": ", "\n", "\t"])
)
def test_any_slip_in_a_scenario_file_is_read_or_refused_with_the_files_name(position, slip):
    Path("s.yaml").write_text(GOOD[:position] + slip + GOOD[position:], encoding="utf-8")
    try:
        assert load_scenario("s.yaml", known=KNOWN).tasks
    except UserError as error:
        assert str(error).startswith("s.yaml: ")


@seeded
@given(st.text(max_size=300), st.text(max_size=300))
def test_any_name_is_a_file_name_and_a_key_of_its_own(name, other):
    if name:
        Path(safe_name(name)).mkdir(exist_ok=True)
        assert Path(safe_name(name)).resolve().parent == Path.cwd()
        _validate_metric_name(f"score/{_key(name)}")
    assert (safe_name(name) == safe_name(other)) == (name == other)


def doubling(first, again):
    return "\n".join([f"a0: &a0 {first}", *(f"a{n}: &a{n} {again.replace('*', f'*a{n - 1}')}" for n in range(1, 60))])


@pytest.mark.parametrize(
    "text",
    [doubling("[x]", "[*, *]"), doubling("{k: v}", "{<<: [*, *]}"), doubling("[x]", "{? [*, *] : v}"), "[" * 5000],
    ids=["aliases", "merges", "keys", "nesting"],
)
def test_a_small_file_that_stands_for_a_huge_one_is_refused_at_once(text):
    started = time.monotonic()
    with pytest.raises(UserError, match="at most 100,000 values, nested 20 deep"):
        parse_yaml(text)
    assert time.monotonic() - started < 3


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("no/such-model", "!!python/object/apply:os.mkdir [ran]"),
        ("lora(rank=4)", "lora(rank=__import__('os').mkdir('ran'))"),
        ("input: text", "transform: \"rotate(degrees=open('ran', 'w'))\""),
        ("text-classification", "text-generation\n    prompt: '{text} {text.__class__.__mro__}'"),
    ],
)
def test_a_scenario_runs_no_code(right, wrong):
    tiny.write_csv(Path("rows.csv"), tiny.text_rows(9, "ab"))
    Path("s.yaml").write_text(GOOD.replace(right, wrong).replace("[f1]", "[]"))
    with pytest.raises(UserError, match="not valid YAML|must be a number|unknown field '__class__'"):
        clforget.check("s.yaml")
    assert not Path("ran").exists()


@pytest.mark.plots
def test_names_stay_names_and_no_cell_of_ours_is_a_formula(scenario):
    scenario |= {"name": "../=1+1 研究", "probes": []}
    scenario["tasks"][0]["name"], scenario["tasks"][1]["name"] = "=cmd|' /C calc'!A0", "@x\n=1/../2"
    results = clforget.run(scenario, strategies="\t(frozen)")
    assert results.folder.resolve().parent == Path("runs").resolve()
    assert json.loads((results.folder / "results.json").read_text())["scenario"] == scenario["name"]
    with (clforget.report(results).parent / "table.csv").open(newline="") as file:
        for cell in (cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@\t\r"))):
            assert float(cell) <= 0
