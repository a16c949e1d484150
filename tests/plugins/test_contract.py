"""Every built-in strategy through the public contract."""

import pytest

from clforget.plugin_system.registry import BUILT_IN, Registry
from clforget.testing import StrategyContract

KNOWN = Registry().strategies
OURS = {name: strategy() for name, strategy in KNOWN.items() if KNOWN.origins[name] == BUILT_IN}
OURS["ranpac"] = KNOWN["ranpac"](features=32)  # its default width would take most of this file's time
OURS |= {f"{name}-protect": KNOWN[name](protect="known") for name in ("ewc", "replay", "lwf", "nullspace")}

OWN_HEAD = ["text-generation", "language-modeling", "multiple-choice", "zero-shot-classification"]
REFUSES = {
    "frozen": OWN_HEAD,
    "ranpac": OWN_HEAD,
    "asft": ["text-regression"],
    "eaft": ["text-regression"],
    "rehearse": ["text-classification", "text-regression", "image-classification", "zero-shot-classification"],
    "isolated": ["shared"],
    "scl": ["text-regression", "text-generation", "language-modeling", "multiple-choice"],
}


class TestBuiltIn(StrategyContract):
    @pytest.fixture(autouse=True, params=OURS)
    def _each(self, request):
        self.strategy, self.refuses = OURS[request.param], REFUSES.get(request.param, ())
