"""Programs rely on these names. Change `public_names.txt` only on purpose, with an upgrade step in the changelog."""

import dataclasses
import inspect
from pathlib import Path

import clforget
from clforget import testing


def signature(function):
    return f"({', '.join(name for name in inspect.signature(function).parameters if name != 'self')})"


def public_names():
    for module in (clforget, testing):
        for name in sorted(module.__all__):
            item = getattr(module, name)
            yield f"{module.__name__}.{name}{signature(item) if inspect.isfunction(item) else ''}"
            members = dict(vars(item)) if inspect.isclass(item) else {}
            if inspect.isclass(item) and dataclasses.is_dataclass(item):
                members |= {field.name: None for field in dataclasses.fields(item)}
            for member, value in sorted(members.items()):
                if not member.startswith(("_", "test_")):
                    yield f"    {member}{signature(value) if inspect.isfunction(value) else ''}"


def test_no_public_name_or_argument_has_changed():
    assert list(public_names()) == Path(__file__).with_name("public_names.txt").read_text().splitlines()
