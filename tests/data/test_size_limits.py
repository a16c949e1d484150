"""Cells and images past a stated limit are refused."""

import json
from pathlib import Path

import pytest
from PIL import Image
from test_tables import read

import clforget
from clforget import UserError
from clforget.data import images


def test_a_cell_past_the_limit():
    long = "x" * 10_000_001
    for name, content in [("rows.csv", f"text,label\n{long},a"), ("rows.jsonl", f'\n{{"text": "{long}", "label": 1}}')]:
        with pytest.raises(UserError, match=f"{name}: (line|row) 2: a cell holds at most 10,000,000 characters"):
            read(content, name)


@pytest.mark.parametrize("column", ["messages", "choices"])
def test_a_nested_cell_counts_as_a_whole(column):
    long = "x " * 2_750_000
    rows = {
        "messages": {"messages": [{"role": role, "content": long} for role in ("user", "assistant")]},
        "choices": {"text": "?", "choices": [long, f"y {long}"], "label": 0},
    }
    kind = "text-generation" if column == "messages" else "multiple-choice"
    with pytest.raises(UserError, match="row 1: a cell holds at most 10,000,000 characters"):
        read(json.dumps(rows[column]), "rows.jsonl", kind=kind)


def test_an_image_past_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS", 99)
    Path("pictures/a").mkdir(parents=True)
    Image.new("1", (10, 10)).save("pictures/a/wide.png")
    task = {"kind": "image-classification", "data": {"train": "pictures", "test": "pictures"}}
    with pytest.raises(UserError, match="a/wide.png: an image has at most 99 pixels"):
        clforget.check({"model": "m", "tasks": [task]})
