import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clforget
from clforget import UserError
from clforget.data.cells import natural_order
from clforget.data.readers.csv import parse_delimited
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare

ROWS = [("café, please", "007"), ("NA", "None"), ('she said "no"', "007"), ("a; b", "null")]
CLEAN = 'text,label\n"café, please",007\nNA,None\n"she said ""no""",007\na; b,null\n'
TABS = "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *ROWS])


def read(content, name="rows.csv", data=None, **task):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    keys = {"model": "m", "tasks": [{"data": {"train": name, "test": name, **(data or {})}, **task}]}
    rows = prepare(load_scenario(keys), None).tasks[0].splits["train"]
    return list(zip(rows.texts(), rows.targets, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        TABS,
        'text;label\ncafé, please;007\nNA;None\nshe said "no";007\n"a; b";null\n',
        TABS.replace('she said "no"', '"she said ""no"""'),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("text,label", " Text , LABEL"),
        "Tickets, by label\nExported on Monday\n\n" + CLEAN,
        CLEAN.replace("NA,", "text,label\nNA,"),
        CLEAN.replace("NA,", "TEXT , Label\nNA,"),
        CLEAN.replace("text,", "ｔｅｘｔ,"),
        CLEAN.encode("utf-8-sig"),
        TABS.encode("utf-16"),
        CLEAN.encode("cp1252"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert read(content) == ROWS


@pytest.mark.parametrize("text", ["监沪钾狙" * 5, "Ünï – “çode”", "привет", "👨‍🎨 ✅", "<meta charset='latin-1'> é"])
def test_utf_8_is_never_taken_for_something_else(text):
    assert read(f"text,label\n{text},a\nOù est ma commande?,b\n")[0] == (text, "a")


def test_json_lines_and_parquet_read_the_same():
    lines = "\n".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)
    assert read(lines, "rows.jsonl") == ROWS
    assert read(lines.replace("\n", "\r"), "rows.jsonl") == ROWS
    assert read(json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1), "rows.json") == ROWS
    table = datasets.Dataset.from_list([{"text": text, "label": label} for text, label in ROWS])
    table.class_encode_column("label").to_parquet("rows.parquet")
    assert read(None, "rows.parquet") == ROWS


def test_bare_quotes_in_tab_separated_text_join_no_rows():
    assert read('text\tlabel\n"opens\ta\ncloses"\tb\n', "rows.tsv") == [('"opens', "a"), ('closes"', "b")]


def test_a_quoted_cell_may_span_lines():
    assert read('text\tlabel\n"two\nlines"\ta\n', "rows.tsv") == [("two\nlines", "a")]


def test_a_file_without_a_header_takes_its_names_from_the_scenario():
    assert read(TABS.partition("\n")[2], data={"columns": ["text", "label"]}) == ROWS


def test_an_indent_is_kept_and_a_space_after_a_comma_is_not():
    def cells(text):
        return parse_delimited(text, "rows.csv", ["a", "b"], None).columns["b"]

    assert cells('a,b\nf,    return 1\ng,"    x, y"\nh, plain\n') == ["    return 1", "    x, y", "plain"]
    assert cells("a,    b\nf,    aligned\n") == ["aligned"]
    assert cells('a,b\nf, "x, y"\n') == ["x, y"]


def test_two_columns_make_a_pair():
    assert read("a,b,label\nleft,right,x\nalone,,y\n", input=["a", "b"]) == [
        (("left", "right"), "x"),
        (("alone", ""), "y"),
    ]


def test_labels_keep_their_commonest_spelling():
    assert [label for _, label in read("text,label\na,spam\nb, Spam\nc,Spam \nd,SPAM\n")] == ["Spam"] * 4


def test_a_regression_reads_decimal_commas():
    assert read("text;label\na;1,5\nb;2,250\nc;3\n", kind="text-regression") == [("a", 1.5), ("b", 2.25), ("c", 3.0)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "rows.csv: the file is empty"),
        ("text,label\n", {}, "no row has both"),
        ("text,label\nyes, sure,a\n", {}, "line 2 has 3 cells"),
        ('text,label\nfine,a\n"never closed,a\nnext,b\n', {}, "line 3: unexpected end"),
        ("text,label,label\na,b,c\n", {}, "more than one column"),
        ("body;label\na;b\n", {}, "unknown column 'text'.*Valid: body, label"),
        (CLEAN, {"data": {"columns": ["text", "label"]}}, "line 1 is a header"),
        ("text;label\na;1,234\n", {"kind": "text-regression"}, "row 2: label is '1,234'"),
        ("text;label\na;1,5\nb;1.234\n", {"kind": "text-regression"}, "row 3: label is '1.234'"),
        ("text,label\na,high\n", {"kind": "text-regression"}, "row 2: label is 'high'"),
        ('{"text": "a", "label": 1}\n{"text"\n', {"name": "rows.jsonl"}, "line 2"),
        ('{"text": "cut \\ud83d", "label": 1}', {"name": "rows.jsonl"}, "row 1: text holds half of a character"),
        ("\n", {"name": "rows.jsonl"}, "the file is empty"),
        ("not parquet", {"name": "rows.parquet"}, "not a readable Parquet file"),
    ],
)
def test_what_cannot_be_read_is_named(content, options, message):
    with pytest.raises(UserError, match=message):
        read(content, **options)


def test_bare_quotes_beside_a_ragged_row_are_read_or_refused_but_never_joined():
    content = 'text\tlabel\n"so good\ta\nbad one\tb{}\na screen of 15"\tb\n'
    assert read(content.format("\t")) == [('"so good', "a"), ("bad one", "b"), ('a screen of 15"', "b")]
    with pytest.raises(UserError, match="line 2: a quote opens here"):
        read(content.format("\nno label"))


@pytest.mark.parametrize("header", ["label,text,", "label,text,,", ",label,text,", "label,text,,note"])
def test_no_text_is_cut_at_a_comma_by_an_unnamed_column(header):
    index = "0," * header.startswith(",")
    assert read(f'{header}\n{index}a,fine,\n{index}b,"hello, world"\n') == [("fine", "a"), ("hello, world", "b")]
    with pytest.raises(UserError, match="line 3 has a cell under a column without a name.*Put quotes"):
        read(f"{header}\n{index}a,fine,\n{index}b,hello, world\n")


def test_a_header_past_the_limit_is_named():
    assert read("a note\n" * 49 + CLEAN) == ROWS
    with pytest.raises(UserError, match="the header is on line 51, but must be in the first 50 lines"):
        read("a note\n" * 50 + CLEAN)


SENTENCES = {
    "shift_jis": ["注文した商品がまだ届きません", "返金をお願いします"],
    "gbk": ["我的订单还没有到", "请给我退款"],
    "cp1251": ["Где мой заказ?", "Отличное обслуживание"],
    "cp866": ["Где мой заказ?", "Отличное обслуживание"],
    "koi8-u": ["Де моє замовлення?", "Відмінний сервіс"],
    "iso8859-2": ["Świetna obsługa", "Proszę o zwrot pieniędzy"],
    "cp1252": ["Où est ma commande?", "C’est déjà payé: 5 €"],
    "cp1250": ["Gdzie jest moje zamówienie?", "Proszę o zwrot pieniędzy"],
    "utf-16-le": ["Où est ma commande?", "Très bien"],
}


@pytest.mark.parametrize("plain_rows", [0, 2000])
@pytest.mark.parametrize("encoding", SENTENCES)
def test_other_encodings_are_recognised_however_late_they_show(encoding, plain_rows):
    texts = ["where is my parcel " * 6 + "now"] * plain_rows + SENTENCES[encoding]
    content = "text,label\n" + "".join(f"{text},a\n" for text in texts)
    assert [text for text, _ in read(content.encode(encoding))] == texts


def test_too_little_text_to_tell_its_encoding_is_not_garbled():
    with pytest.raises(UserError, match="it is not UTF-8, and could be"):
        read("text,label\nありがとうございます 0,pos\n".encode("cp932"))
    assert read("text,label\nIt cost £5 0,pos\n".encode("cp1252")) == [("It cost £5 0", "pos")]


def test_an_encoding_that_is_in_doubt_is_asked_for():
    content = "text,label\nPerché è così lento?,a\nNon è arrivato,b\n".encode("cp1252")
    with pytest.raises(UserError, match="could be cp1252 or cp1251.*encoding: cp1252"):
        read(content)
    assert read(content, data={"encoding": "cp1252"})[1] == ("Non è arrivato", "b")
    with pytest.raises(UserError, match="unknown encoding 'zip'"):
        read(content, data={"encoding": "zip"})


@pytest.mark.parametrize("text", ["café", "Где мой заказ?", "返金をお願いします"])
def test_one_stray_byte_in_utf_8_is_named_and_garbles_nothing(text):
    with pytest.raises(UserError, match="rows.csv: line 3 holds the byte 0x92, which is not utf-8"):
        read(f"text,label\n{text},a\n".encode() + b"it\x92s,b\n")


def test_a_spreadsheets_total_is_no_example():
    rows = "text,label\na,1\nb,2.5\nTotal,{}\n"
    assert read(rows.format(3.5), kind="text-regression") == [("a", 1), ("b", 2.5)]
    assert len(read(rows.format(2), kind="text-regression")) == 3


def test_check_says_what_would_spoil_a_result(bert_folder):
    Path("train.csv").write_text("text,label\nw1,a\nw2 w2 w2,b\nw3,-1\n")
    Path("test.csv").write_text("text,label\nw4,b\n")
    task = {"data": {"train": "train.csv", "test": "test.csv"}, "train": {"max_length": 4}}
    report = clforget.check({"model": bert_folder, "tasks": [task]})
    assert report["tasks"][0]["cut"] == 1 / 4
    expected = ["every test row has the label 'b'", "1 rows have the label -1", "25% of the texts are cut"]
    for warning, start in zip(report["warnings"], expected, strict=True):
        assert warning.startswith(f"task-1: {start}")
    assert clforget.check({"model": "no/such-model", "tasks": [task]})["tasks"][0]["cut"] is None


def test_a_parquet_file_may_have_columns_of_any_type():
    extra = pa.array([[("key", 1)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"text": ["a"], "label": [3], "extra": extra}), "rows.parquet")
    assert read(None, "rows.parquet") == [("a", "3")]


def test_labels_are_ordered_by_value():
    assert natural_order(["1", "-1", "10", "0.5", "a10", "A2"]) == ["-1", "0.5", "1", "10", "A2", "a10"]


def test_the_header_of_a_well_known_layout_is_found_whatever_the_rows_hold():
    rows = read("instruction,output\nName a column,text\n", kind="text-generation")
    assert [(str(prompt), answer) for prompt, answer in rows] == [("Name a column", ("text",))]


def test_a_cell_holds_its_choices_as_json():
    rows = read('text,choices,label\nq,"[""x"", ""y, z""]",B\n', kind="multiple-choice")
    assert [(prompt.choices, answer) for prompt, answer in rows] == [(("x", "y, z"), "y, z")]


def test_a_tag_beside_its_combinations_is_refused():
    with pytest.raises(UserError, match="several tags, as in 'x.y'"):
        read("text,label\na,x|y\nb,x\nc,z\n")


def test_a_column_with_the_whole_example_is_no_input():
    with pytest.raises(UserError, match="input holds text, which repeats the target"):
        read("question,label,text\nWho?,Ann,Q: Who? A: Ann\nWhen?,Now,Q: When? A: Now\n", kind="text-generation")


@pytest.mark.parametrize("as_json", [False, True])
def test_tool_calls_in_parquet_have_only_their_own_arguments(as_json):
    def conversation(**arguments):
        call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = [conversation(tree="oak"), conversation(year=7)]
    features = datasets.Features({"messages": datasets.List(datasets.Json())}) if as_json else None
    datasets.Dataset.from_list(rows, features).to_parquet("rows.parquet")
    lines = "\n".join(map(json.dumps, rows))
    assert read(None, "rows.parquet", kind="text-generation") == read(lines, "rows.jsonl", kind="text-generation")
