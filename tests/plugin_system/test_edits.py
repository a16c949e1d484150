"""An edit to a strategy's code must change its fingerprint, wherever the code stands."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest

from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec

CELL = """
import torch
from clforget import Strategy, hookimpl

SETTINGS = {"power": 1}

def helper(loss, scale=2):
    return 3 * scale * loss ** SETTINGS["power"]

class Mine(Strategy):
    name = "mine"
    SHIFT = 4

    @staticmethod
    def weight():
        return 5

    @hookimpl
    def extra_loss(self, step):
        return {name: self.weight() * helper(step.loss) + self.SHIFT for name in ["mine"]}

    @hookimpl
    @torch.no_grad()
    def after_task(self):
        self.state["done"] = 6
"""


def fingerprint(module):
    return StrategySpec.parse("mine", Registry([module.Mine]).strategies).fingerprint()


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", module := ModuleType("notebook"))
    exec(CELL, vars(module))
    return module


@pytest.mark.parametrize("number", "123456")
def test_an_edit_in_a_notebook_counts_and_running_the_cell_again_does_not(notebook, number):
    before = fingerprint(notebook)
    exec(CELL, vars(notebook))
    assert fingerprint(notebook) == before
    exec(CELL.replace(number, "9"), vars(notebook))
    assert fingerprint(notebook) != before


def test_a_helper_that_is_defined_again_in_a_later_cell_counts(notebook):
    before = fingerprint(notebook)
    exec("def helper(loss): return loss", vars(notebook))
    assert fingerprint(notebook) != before


def test_an_edit_beside_the_module_in_its_package_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    fingerprints = []
    for package, factor in {"one": 1, "same": 1, "other": 2}.items():
        Path(package).mkdir()
        Path(package, "mine.py").write_text(f"from .parts import part\n{CELL}")
        Path(package, "parts.py").write_text(f"def part(): return {factor}")
        importlib.invalidate_caches()
        fingerprints.append(fingerprint(importlib.import_module(f"{package}.mine")))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
