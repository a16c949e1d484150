import sys
import tomllib
from pathlib import Path

import pytest

import clforget
from clforget.utils.extras import EXTRAS

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
WORKBOOK = {"tasks.0.data.train": "rows.xlsx"}
METEOR = {"tasks.0.kind": "text-generation", "tasks.0.metrics": ["meteor"]}


@pytest.mark.parametrize(
    ("extra", "command", "arguments"),
    [
        ("tune", "tune", {}),
        ("tune", "run", {"tune": 2}),
        ("parallel", "run", {"workers": 2}),
        ("quantize", "check", {"overrides": {"model.quantize": "4bit"}}),
        ("excel", "check", {"overrides": WORKBOOK}),
        ("lm-eval", "check", {"overrides": {"probes.0.data": {"lm_eval": "piqa"}}}),
        ("meteor", "check", {"overrides": METEOR}),
    ],
)
def test_a_missing_extra_is_named_with_its_remedy(scenario, monkeypatch, extra, command, arguments):
    _, module, package = EXTRAS[extra]
    assert any(line.startswith(f"{package}>") for line in PROJECT["optional-dependencies"][extra])
    Path("rows.xlsx").write_bytes(b"PK\x03\x04")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(clforget.UserError, match=f"needs the extra '{extra}'. Install it with: pip install {package}"):
        getattr(clforget, command)(scenario, **arguments)
