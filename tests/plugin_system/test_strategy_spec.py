import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clforget import UserError
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.utils.call_syntax import parse_calls

KNOWN = Registry().strategies


def test_options_are_resolved_with_their_defaults_and_types():
    spec = StrategySpec.parse(" LoRA(rank=4, targets=['a']) + ewc(strength=100)+train(lr=1e-4)", KNOWN)
    lora, ewc = spec.options().values()
    assert (lora["rank"], lora["alpha"], lora["targets"], repr(ewc["strength"])) == (4, 8, ["a"], "100.0")
    assert spec.train == {"lr": 1e-4}


def test_the_fingerprint_follows_the_meaning_and_not_the_spelling():
    same, respelt, *others = (
        StrategySpec.parse(text, KNOWN).fingerprint()
        for text in ("lora+ewc", "lora(rank=8) + EWC", "lora(rank=4)+ewc", "ewc+lora")
    )
    assert same == respelt
    assert same not in others


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora(4)", "cannot be read"),
        ("lora+", "cannot be read"),
        ("lora(rank=1, rank=2)", "once"),
        ("lora(rank=len('ab'))", "must be a number"),
        ("ewc(fisher=exact)", "'quoted text'"),
        ("ewc(fisher='true')", "'sampled', 'exact', 'empirical' or 'batched'"),
        ("lora(rank=0)", "rank should be greater than or equal to 1"),
        ("vefa(max_scale=-1)", "max_scale should be greater"),
        ("naive+train(lrr=1)", "Did you mean 'lr'"),
        ("ewc+ewc", "twice"),
        ("lora+vefa", "both decide which weights train"),
        ("ewc+joint", "joint resets them"),
        ("nullspace+joint", "both decide how the weights are set back"),
        (KNOWN["ewc"](), "Pass its class as plugins"),
        ("joint+l2sp", "joint resets them"),
        ("ewc+" * 999, "longer than 2000"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(text, message):
    with pytest.raises(UserError, match=message):
        StrategySpec.parse(text, KNOWN)


NAMES = st.from_regex(r"x[a-z_]{0,5}", fullmatch=True)
VALUES = st.one_of(st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text(max_size=9), st.none())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(NAMES, st.dictionaries(NAMES, VALUES, max_size=3)), min_size=1, max_size=3))
def test_written_calls_are_read_back(calls):
    text = "+".join(f"{name}({', '.join(f'{k}={v!r}' for k, v in options.items())})" for name, options in calls)
    assert parse_calls(text) == calls


def test_the_fingerprint_is_of_the_code_that_was_imported():
    code = Path(sys.modules[KNOWN["naive"].__module__].__file__).read_text().replace('"naive"', '"mine"')
    Path("mine.py").write_text(code)
    spec = StrategySpec.parse("mine", Registry(["mine.py"]).strategies)
    before = spec.fingerprint()
    Path("mine.py").write_text(code + "EDITED = True\n")
    assert spec.fingerprint() == before != StrategySpec.parse("mine", Registry(["mine.py"]).strategies).fingerprint()
