import datetime
from pathlib import Path

import openpyxl
import pytest
from test_tables import ROWS, read

from clforget import UserError

HEADER = ("text", "label")


def save(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save("rows.xlsx")


def test_a_sheet_with_a_title_empty_rows_and_notes_beside_it_reads_as_a_clean_file():
    save(
        notes=[["Read me"]], tickets=[["Tickets"], [], [None, " Text", "LABEL "], *([None, *r, "?"] for r in ROWS), []]
    )
    assert read(None, "rows.xlsx") == ROWS


def test_numbers_and_dates_are_the_text_that_was_typed():
    save(one=[HEADER, (1984, 1), (datetime.date(2020, 1, 31), 2.0), (2.5, "2")])
    assert read(None, "rows.xlsx") == [("1984", "1"), ("2020-01-31", "2"), ("2.5", "2")]
    save(one=[HEADER, ("a", 1.234)])
    assert read(None, "rows.xlsx", kind="text-regression") == [("a", 1.234)]


def test_of_several_sheets_one_is_named_or_is_called_as_its_split():
    save(Train=[HEADER, *ROWS], Test=[HEADER, ("other", "007")])
    assert read(None, "rows.xlsx") == ROWS
    save(train=[HEADER, *ROWS], test=[("text", "lable"), *ROWS])
    with pytest.raises(UserError, match="unknown column 'label'"):
        read(None, "rows.xlsx")
    save(north=[HEADER, ("other", "007")], south=[HEADER, *ROWS])
    assert read(None, "rows.xlsx", {"sheet": "South"}) == ROWS
    assert read(None, "rows.xlsx", {"sheet": {"train": "south", "test": "north"}}) == ROWS
    with pytest.raises(UserError, match="rows.xlsx: the sheets north, south could each be meant"):
        read(None, "rows.xlsx")
    with pytest.raises(UserError, match="Did you mean 'south'"):
        read(None, "rows.xlsx", {"sheet": "souht"})


def test_a_file_that_is_not_what_its_name_says():
    save(one=[HEADER, *ROWS])
    with pytest.raises(UserError, match="rows.csv: .*not a text table. Give a workbook its own ending"):
        read(Path("rows.xlsx").read_bytes())
    with pytest.raises(UserError, match="not a workbook"):
        read("text,label\na,b\n", "rows.xlsx")


def test_a_header_past_the_limit_is_named_in_a_sheet_too():
    save(one=[*[["a note"]] * 50, HEADER, *ROWS])
    with pytest.raises(UserError, match="the header is on line 51, but must be in the first 50 lines"):
        read(None, "rows.xlsx")
