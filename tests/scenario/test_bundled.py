import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from clforget_scenarios import vefa_line

import clforget
from clforget.plugin_system.registry import Registry
from clforget.runner.request import parse_specs
from clforget.scenario.bundled import bundled
from clforget.scenario.loader import load_scenario

MIRROR = Path(__file__).parents[3] / "shared/data"
#: The test rows that these data sets have among their training rows too, and that are left out of the scores.
REPEATED = {
    "protect": {"wikitext": 1},
    "entities": {"music": 1},
    "retrieval": {"stsb": 2},
    "tags": dict.fromkeys(("emotions-1", "emotions-2", "emotions-3"), 2),
}


@pytest.mark.parametrize("name", bundled())
def test_every_bundled_scenario_has_valid_keys_and_strategies(name):
    written = yaml.safe_load(bundled()[name].read_text())["strategies"]
    known = Registry()
    assert [spec.text for spec in parse_specs(None, load_scenario(name, None, known), known)] == written


@pytest.mark.skipif(not MIRROR.is_dir(), reason="needs the data in ../shared/data")
@pytest.mark.parametrize("name", bundled())
def test_every_bundled_scenario_reads_the_real_data_and_no_test_row_is_trained_on(name):
    if name == "vefa-clip":
        pytest.skip("six of its seven data sets are not in the mirror")
    report = clforget.check(name, data_root=MIRROR)
    assert all(task["train"] and task["test"] for task in report["tasks"])
    common = REPEATED.get(name, {})
    assert {entry["name"]: entry["leaked"] for entry in report["tasks"] + report["probes"] if entry["leaked"]} == common
    others = [warning for warning in report["warnings"] if not re.search("max_length|also training rows", warning)]
    assert len(others) == {"retrieval": 1}.get(name, 0), others  # one of Cranfield's relevant abstracts is empty


def test_the_line_follows_gradient_descent_by_hand():
    x, y = np.array(vefa_line.X), np.array(vefa_line.Y)
    delta = k = 0.0
    for _ in range(5):
        delta -= 0.03 * np.mean(2 * ((5 + delta) * x - y) * x)
        k -= 0.03 * np.mean(2 * (5 * (1 + k) * x - y) * 5 * x)
    weights, features = np.mean(((5 + delta) * x - y) ** 2), np.mean((5 * (1 + k) * x - y) ** 2)
    assert list(vefa_line.errors_after(5).values()) == pytest.approx([weights, features, features], rel=1e-4)
