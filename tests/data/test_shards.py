"""Rows that arrive compressed, in several files, or as `datasets` saved them."""

import bz2
import gzip
import json
import lzma
import shutil
import zipfile
from pathlib import Path

import datasets
import pandas
import pyarrow as pa
import pytest
from test_tables import CLEAN, ROWS, read

from clforget import UserError
from clforget.data.loading import read_splits
from clforget.scenario.data_schema import DataConfig
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare

RECORDS = [{"text": text, "label": label} for text, label in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def task_of(data, data_root=None, **keys):
    return prepare(load_scenario({"model": "m", "tasks": [{"data": data, **keys}]}), data_root).tasks[0]


def texts(data, data_root=None):
    return {split: rows.texts() for split, rows in task_of(data, data_root).splits.items()}


def numbered(word, start, stop):
    return [f"{word} {number}" for number in range(start, stop)]


def rows_of(texts):
    return datasets.Dataset.from_dict({"text": texts, "label": ["ab"[int(text[-1]) % 2] for text in texts]})


def write(name, texts):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    frame = rows_of(texts).to_pandas()
    writers = {
        ".parquet": frame.to_parquet,
        ".csv": frame.to_csv,
        ".jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
    }
    writers[Path(name).suffixes[0]](name)


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
        ("lz4", lambda content: pa.compress(content, "lz4", asbytes=True)),
    ],
)
def test_a_compressed_file_reads_as_the_plain_one(ending, compress):
    parquet = pandas.DataFrame(RECORDS).to_parquet()
    forms = {"csv": CLEAN.encode(), "jsonl": LINES.encode(), "json": json.dumps(RECORDS).encode(), "parquet": parquet}
    for form, content in forms.items():
        assert read(compress(content), f"rows.{form}.{ending}") == ROWS
    with pytest.raises(UserError, match=f"rows.csv.{ending}: it is damaged"):
        read(compress(CLEAN.encode())[:-9], f"rows.csv.{ending}")


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl", "rows.json.gz", "rows.jsonl.gz"])
def test_conversations_keep_their_cells_whatever_their_shapes(name):
    records = [
        {"conversations": [{"from": "human", "value": "hi"}], "tools": "[]"},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "007"}]}, {"content": None}]},
        {"instruction": "  add", "input": "", "output": 4},
    ]
    text = "\n".join(map(json.dumps, records)) if "jsonl" in name else json.dumps(records, indent=1)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    columns = read_splits(DataConfig(train=name), ["text", "label"], Path(), None)["train"].columns
    assert [{key: columns[key][row] for key in record} for row, record in enumerate(records)] == records


def test_an_archive_is_read_only_if_it_holds_one_file():
    pandas.DataFrame(RECORDS).to_csv("rows.csv.zip")
    assert read(None, "rows.csv.zip") == ROWS
    with zipfile.ZipFile("rows.csv.zip", "a") as archive:
        archive.writestr("more.csv", CLEAN)
    with pytest.raises(UserError, match="holds 2 files"):
        read(None, "rows.csv.zip")


@pytest.mark.parametrize("ending", ["parquet", "csv", "jsonl.gz"])
def test_a_folder_a_glob_and_a_list_give_every_shards_rows_once(ending):
    names = [f"shards/part-{number}.{ending}" for number in range(3)]
    for number, name in enumerate(names):
        write(name, numbered("row", 4 * number, 4 * number + 4))
    for stray in ("README.md", "_SUCCESS", f".part-0.{ending}", "dataset_info.json"):
        Path("shards", stray).write_text("{}")
    Path(f"shards/part-3.{ending}").touch()
    write("held.csv", numbered("held", 0, 2))
    for train in ("shards", f"shards/*.{ending}", "shards/**", names, [names[0], "shards/part-*"]):
        rows = task_of({"train": train, "test": "held.csv"}).splits["train"]
        assert (rows.texts(), rows.targets) == (numbered("row", 0, 12), list("ab" * 6))
        assert len(set(rows.ids)) == 12
        assert rows.ids[4].startswith(f"train:part-1.{ending}:")


def test_a_single_file_keeps_its_line_numbers_as_ids():
    write("rows[1].csv", numbered("row", 0, 2))
    write("held.csv", numbered("held", 0, 2))
    for train in ("rows[1].csv", ["rows[1].csv"], "rows*"):
        assert task_of({"train": train, "test": "held.csv"}).splits["train"].ids == ["train:2", "train:3"]


@pytest.mark.parametrize("layout", ["set/data/{}-0000{}-of-00002.parquet", "set/{}/{}.csv"])
def test_a_folder_with_several_splits_keeps_them_apart(layout):
    for split in ("train", "dev", "test"):
        for shard in range(2):
            write(layout.format(split, shard), numbered(split, 2 * shard, 2 * shard + 2))
    train, dev, test = (numbered(split, 0, 4) for split in ("train", "dev", "test"))
    assert texts({"train": "set"}) == {"train": train, "validation": dev, "test": test}
    assert texts({"train": "set", "test": layout.format("dev", "*")}) == {"train": train, "test": dev}


def test_shards_that_number_their_classes_differently_keep_their_labels():
    for name, classes in {"a": ["no", "yes"], "b": ["yes", "maybe", "no"]}.items():
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=classes))
        columns = {"text": [f"{name} {label}" for label in classes], "label": list(range(len(classes)))}
        datasets.Dataset.from_dict(columns, features).to_parquet(f"set/{name}.parquet")
    assert [label for _, label in read(None, "set")] == ["no", "yes", "yes", "maybe", "no"]


def test_a_partitioned_folder_has_its_column():
    pandas.DataFrame({"text": ["x", "y", "z"], "label": ["a/b", "c", "a/b"]}).to_parquet("set", partition_cols="label")
    assert read(None, "set") == [("x", "a/b"), ("z", "a/b"), ("y", "c")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"plot.png": ""}, "holds nothing that this kind of task reads"),
        ({"a.csv": CLEAN, "a.jsonl": LINES}, "both .csv and .jsonl"),
        ({"test.csv": CLEAN}, "no train split, only test"),
        ({"test.csv": CLEAN, "rows.csv": CLEAN}, "test.csv says which split it is, and rows.csv does not"),
        ({"a.csv": CLEAN, "b.csv": "text,class\nx,y\n"}, "b.csv lacks the column 'label'"),
        ({"a.csv": CLEAN, "b.csv": "text,label\nx,y,z\n"}, "b.csv: line 2 has 3 cells"),
    ],
)
def test_a_folder_that_is_not_plainly_one_table_is_refused(files, message):
    Path("set").mkdir()
    for name, content in files.items():
        Path("set", name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(None, "set")
    with pytest.raises(UserError, match=r"no file matches .*\*.tsv"):
        read(None, "set/*.tsv")


def save_and_map(rows, folder):
    rows.save_to_disk(folder)
    datasets.load_from_disk(folder).map(lambda row: {"text": row["text"].upper()})
    assert list(Path(folder).rglob("cache-*.arrow"))


def test_a_saved_data_set_has_its_own_rows_and_not_those_that_map_cached():
    expected = {"train": numbered("train", 0, 20), "test": numbered("test", 0, 4)}
    splits = {split: rows_of(texts).class_encode_column("label") for split, texts in expected.items()}
    save_and_map(datasets.DatasetDict(splits), "root/org/both")
    save_and_map(datasets.DatasetDict(splits), "root/org/configs/en")
    save_and_map(splits["train"], "root/org/one")
    for data in (
        {"train": "root/org/both"},
        {"train": "root/org/one", "test": "root/org/both"},
        {"train": "root/org/one/*.arrow", "test": "root/org/both/test"},
        {"hub": "org/both"},
        {"hub": "org/configs", "config": "en"},
    ):
        assert texts(data, Path("root")) == expected
        assert task_of(data, Path("root")).splits["test"].targets == list("abab")
    for data in ({"hub": "org/one"}, {"train": "root/org/one"}):
        held = texts(data, Path("root"))
        assert sorted(held["train"] + held["test"]) == sorted(expected["train"])
    with pytest.raises(UserError, match="unknown config 'de'.*Valid: en"):
        texts({"hub": "org/configs", "config": "de"}, Path("root"))


@pytest.mark.parametrize("train", ["set", "set/train", "set/train/*.csv", ["set/train/0.csv", "set/train/1.csv"]])
def test_a_split_is_lost_when_its_files_are_gone(train):
    for name in ("train/0", "train/1", "test/0"):
        write(f"set/{name}.csv", numbered("row", 0, 2))
    data = load_scenario({"model": "m", "tasks": [{"data": {"train": train, "test": "set"}}]}).tasks[0].data
    assert data.lost_splits(Path.cwd()) == []
    shutil.rmtree("set/train")
    assert data.lost_splits(Path.cwd()) == ["train"]
    Path("set/test/0.csv").unlink()
    assert data.lost_splits(Path.cwd()) == ["train", "test"]
