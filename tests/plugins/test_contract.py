"""Every built-in strategy through the public contract."""

import pytest

from clforget.kinds import TASK_KINDS
from clforget.plugin_system.registry import BUILT_IN, Registry
from clforget.testing import StrategyContract

KNOWN = Registry().strategies
OURS = {name: strategy() for name, strategy in KNOWN.items() if KNOWN.origins[name] == BUILT_IN}
OURS["ranpac"] = KNOWN["ranpac"](features=32)  # its default width would take most of this file's time
OURS |= {f"{name}-protect": KNOWN[name](protect="known") for name in ("ewc", "replay", "lwf", "nullspace")}

OWN_HEAD = ["text-generation", "language-modeling", "multiple-choice", "zero-shot-classification", "text-embedding"]
SEVERAL = ["multi-label-classification", "token-classification"]
ONE_CLASS = ["text-classification", "image-classification"]


def all_but(*kinds):
    return [kind for kind in TASK_KINDS if kind not in kinds]


REFUSES = {
    "frozen": OWN_HEAD,
    "ranpac": OWN_HEAD + SEVERAL,
    **dict.fromkeys(("analytic", "ncm"), all_but(*ONE_CLASS)),
    "derpp": [*OWN_HEAD, "token-classification"],
    "er_ace": [*all_but(*ONE_CLASS), "per-task"],
    "extendner": [*all_but("token-classification"), "per-task"],
    "zscl": all_but("text-embedding"),
    **{name: [(kind, "shared") for kind in SEVERAL] for name in ("nullspace", "nullspace-protect")},
    **dict.fromkeys(("asft", "eaft"), ("text-regression", "multi-label-classification", "text-embedding")),
    "rehearse": all_but("text-generation", "language-modeling", "multiple-choice"),
    "isolated": ["shared"],
    "scl": all_but(*ONE_CLASS, "zero-shot-classification"),
}


class TestBuiltIn(StrategyContract):
    @pytest.fixture(autouse=True, params=OURS)
    def _each(self, request):
        self.strategy, self.refuses = OURS[request.param], REFUSES.get(request.param, ())
