from pathlib import Path

import datasets
import pandas
import pytest
from test_shards import task_of

from clforget import UserError

COLOURS = ["red", "green", "blue", "grey"]


def chosen(choices, written, file="rows.jsonl", **keys):
    rows = [{"text": f"q{n}", **dict(zip("abcd", choices, strict=True)), "label": a} for n, a in enumerate(written)]
    frame = pandas.DataFrame(rows)
    Path(file).write_text(frame.to_csv() if file.endswith("csv") else frame.to_json(orient="records", lines=True))
    task = task_of({"train": file, "test": file}, kind="multiple-choice", choices=list("abcd"), **keys)
    return task.splits["train"].targets


@pytest.mark.parametrize("file", ["rows.csv", "rows.jsonl"])
@pytest.mark.parametrize(
    ("choices", "written", "meanings"),
    [
        ([3, 2, 1, 0], [0, 1, 3], {"text": ["0", "1", "3"], "from-0": ["3", "2", "0"]}),
        (COLOURS, [1, 2, 3], {"from-0": ["green", "blue", "grey"], "from-1": ["red", "green", "blue"]}),
        (list("BADC"), ["A", "D"], {"text": ["A", "D"], "letter": ["B", "C"]}),
    ],
)
def test_answers_with_two_meanings_need_the_key(file, choices, written, meanings):
    with pytest.raises(UserError, match="is ambiguous. Add answers: {} .* or answers: {} ".format(*meanings)):
        chosen(choices, written, file)
    for answers, expected in meanings.items():
        assert chosen(choices, written, file, answers=answers) == expected


@pytest.mark.parametrize("file", ["rows.csv", "rows.jsonl"])
def test_answers_with_one_meaning_need_none(file):
    assert chosen(COLOURS, [0, 2], file) == chosen(COLOURS, [0.0, 2.0], file) == ["red", "blue"]
    assert chosen(COLOURS, [1, 4], file) == ["red", "grey"]
    assert chosen([0, 1, 2, 3], [0, 3], file) == ["0", "3"]
    assert chosen([7, 1, 12, 2], [12, 1], file) == ["12", "1"]
    with pytest.raises(UserError, match="'0' is none of its choices. The task says answers: from-1"):
        chosen(COLOURS, [0, 2], file, answers="from-1")


def test_a_number_among_choices_that_are_texts_is_a_position():
    assert chosen(list("3210"), [0, 1]) == ["3", "2"]


def test_class_numbers_count_from_0():
    columns = {"text": ["p", "q"], "choices": [COLOURS] * 2, "label": [1, 2]}
    datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=list("1234"))).to_parquet(
        "a.parquet"
    )
    data = {"train": "a.parquet", "test": "a.parquet"}
    assert task_of(data, kind="multiple-choice").splits["train"].targets == ["green", "blue"]
    with pytest.raises(UserError, match="class numbers, which count from 0"):
        task_of(data, kind="multiple-choice", answers="from-1")
