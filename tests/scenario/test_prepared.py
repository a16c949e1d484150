from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import clforget
from clforget import UserError
from clforget.data.image_transforms import parse_transform
from clforget.data.rows import Rows
from clforget.data.sampling import stratified_ranking
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare


def keys(count=70, labels="abcdefg", **task):
    rows = [(f"text {row}", labels[row % len(labels)], ["North", "south", "north "][row % 3]) for row in range(count)]
    tiny.write_csv(Path("rows.csv"), rows, ("text", "label", "region"))
    return {"model": "m", "tasks": [{"name": "t", "data": {"train": "rows.csv"}, **task}]}


def tasks(**options):
    return prepare(load_scenario(keys(**options)), None).tasks


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.integers(1, 80))
def test_a_sample_holds_every_class_and_about_in_proportion(strata, size):
    ranking = stratified_ranking(strata)
    assert sorted(ranking) == list(range(len(strata)))
    sample, sizes = Counter(strata[position] for position in ranking[:size]), Counter(strata)
    assert len(sample) == min(size, len(sizes))
    assert all(abs(sample[s] - sample.total() * sizes[s] / len(strata)) <= len(sizes) for s in sizes)


def test_held_out_splits_are_stratified_seeded_and_apart():
    (task,), (again,) = (tasks(limit={"train": 21, "validation": 7}) for _ in range(2))
    counts = {split: set(Counter(rows.targets).values()) for split, rows in task.splits.items()}
    assert counts == {"train": {3}, "validation": {1}, "test": {2}}
    assert len({id_ for rows in task.splits.values() for id_ in rows.ids}) == 42
    assert task.splits["test"].ids == again.splits["test"].ids


def test_a_cut_by_classes_loses_none_when_they_do_not_divide_evenly():
    assert [task.labels for task in tasks(cut={"classes": 3})] == [["a", "b", "c"], ["d", "e"], ["f", "g"]]
    shuffled = [label for task in tasks(cut={"classes": 3, "seed": 1}) for label in task.labels]
    assert shuffled != sorted(shuffled) == list("abcdefg")


def test_a_cut_by_listed_classes_cuts_the_test_rows_too():
    first, second = tasks(cut={"classes": [["G", "a"], ["b"]]})
    assert (first.name, set(first.splits["test"].targets), second.labels) == ("t-1", {"a", "g"}, ["b"])


def test_a_cut_by_a_column_joins_its_spellings():
    sizes = {task.name: sum(map(len, task.splits.values())) for task in tasks(cut={"column": "Region"})}
    assert {name.lower(): size for name, size in sizes.items()} == {"t-north": 47, "t-south": 23}


def test_a_cut_reads_the_rows_once_and_makes_no_more_tasks_than_a_scenario_can_have(monkeypatch):
    reads, names = [], Rows.names
    monkeypatch.setattr(Rows, "names", lambda rows, column: reads.append(column) or names(rows, column))
    assert len(tasks(cut={"classes": 7})) == 7
    assert reads == ["label"] * 2  # the training rows, and the test rows
    with pytest.raises(UserError, match="2,400 tasks, and a scenario can have 2,000"):
        tasks(count=3000, cut={"column": "text"})


def test_where_keeps_the_matching_rows():
    (task,) = tasks(where={"region": "south", "label": ["a", "b"]})
    assert sum(map(len, task.splits.values())) == 7
    with pytest.raises(UserError, match="Did you mean 'south'"):
        tasks(where={"region": "suoth"})


def test_check_warns_of_what_would_spoil_a_result():
    scenario = keys(labels="a")
    scenario["tasks"][0]["data"]["test"] = tiny.write_csv(Path("t.csv"), [("Text  1", "a"), ("new", "z"), ("x", "")])
    warnings = "\n".join(clforget.check(scenario)["warnings"])
    for expected in ("1 of 2 test rows are also training rows", "not among the training rows: z", "nothing to learn"):
        assert expected in warnings
    assert "1 rows have no label and are left out; the first is row 4" in warnings


@pytest.fixture
def mirror(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "maybe"]))
    for split, labels in {"train": [0, 1, 1], "validation": [1, 0], "test": [-1, -1]}.items():
        columns = {"text": [f"{split} {row}" for row in range(len(labels))], "label": labels}
        datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / f"mirror/org/set/{split}.parquet")
    return tmp_path / "mirror"


def test_a_hub_id_is_found_in_the_data_root_with_its_label_names(mirror, monkeypatch):
    monkeypatch.setenv("CLFORGET_DATA_ROOT", str(mirror))
    (task,) = clforget.check({"model": "m", "tasks": [{"data": {"hub": "org/set", "test": "validation"}}]})["tasks"]
    assert (task["train"], task["test"], list(task["labels"].items())) == (3, 2, [("no", 1), ("maybe", 2)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"hub": "org/set"}, "add test: validation"),
        ({"hub": "org/set", "test": "validaton"}, "Did you mean 'validation'"),
        ({"hub": "org/set", "config": "x"}, "unknown config 'x'"),
        ({"hub": "org/sett"}, "Did you mean 'org/set'"),
    ],
)
def test_a_mistake_in_a_hub_source_is_named(mirror, data, message):
    with pytest.raises(UserError, match=message):
        clforget.check({"model": "m", "tasks": [{"data": data}]}, data_root=mirror)


def test_a_data_set_that_is_a_script_is_refused_with_the_reason(mirror):
    (mirror / "org/old").mkdir()
    (mirror / "org/old/old.py").write_text("raise SystemExit")
    with pytest.raises(UserError, match="is a script, which is never run"):
        clforget.check({"model": "m", "tasks": [{"data": {"hub": "org/old"}}]}, data_root=mirror)


def test_an_image_folder_may_hold_any_mode_and_stray_files(dinov2_folder):
    for label, mode in (("cat", "L"), ("dog", "RGBA")):
        Path("pets", label).mkdir(parents=True)
        for number in range(5):
            Image.new(mode, (9 + number, 9), "white").save(f"pets/{label}/{number}.PNG")
        for stray in ("notes.txt", "._0.png"):
            Path("pets", label, stray).write_text("not an image")
    scenario = {"model": dinov2_folder, "tasks": [{"kind": "image-classification", "data": {"train": "pets"}}]}
    assert clforget.check(scenario)["tasks"][0]["labels"] == {"cat": 4, "dog": 4}
    dataset = clforget.benchmark(scenario).train_stream[0].dataset
    assert {(tuple(dataset[i][0].shape), dataset[i][0].min().item()) for i in range(8)} == {((3, 28, 28), 1.0)}

    Path("pets/cat/broken.png").write_text("not an image")
    with pytest.raises(UserError, match="cat/broken.png: this is not an image"):
        clforget.check(scenario)


def test_a_picture_is_turned_as_its_exif_data_says(dinov2_folder):
    upright, exif = Image.fromarray(np.arange(28 * 28).reshape(28, 28).astype("uint8")), Image.Exif()
    exif[0x0112] = 6
    Path("images/a").mkdir(parents=True)
    upright.save("images/a/upright.png")
    upright.rotate(90).save("images/a/turned.png", exif=exif)
    Path("images/stray.txt").write_text("")
    task = {"kind": "image-classification", "data": {"train": "images", "test": "images"}}
    scenario = {"model": dinov2_folder, "tasks": [task]}
    dataset = clforget.benchmark(scenario).train_stream[0].dataset
    assert dataset[0][0].tolist() == dataset[1][0].tolist()
    assert "1 files are left out" in clforget.check(scenario)["warnings"][0]


def test_deep_and_transparent_images_look_as_a_viewer_shows_them(dinov2_folder):
    drawing = np.zeros((28, 28), dtype=bool)
    drawing[:9] = True
    Path("images/a").mkdir(parents=True)
    Image.fromarray(np.where(drawing, 64, 255).astype("uint8")).save("images/a/plain.png")
    Image.fromarray(np.where(drawing, 64 * 257, 65535).astype("uint16")).save("images/a/deep.png")
    Image.fromarray(np.dstack([np.full((28, 28), 64), drawing * 255]).astype("uint8")).save("images/a/clear.png")
    task = {"kind": "image-classification", "data": {"train": "images", "test": "images"}}
    dataset = clforget.benchmark({"model": dinov2_folder, "tasks": [task]}).train_stream[0].dataset
    assert dataset[0][0].tolist() == dataset[1][0].tolist() == dataset[2][0].tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("none", [[1, 2], [3, 4]]),
        ("rotate(degrees=90)", [[2, 4], [1, 3]]),
        ("invert+mirror", [[253, 254], [251, 252]]),
        ("flip+grayscale", [[3, 4], [1, 2]]),
        ("permute(seed=0)", np.array([1, 2, 3, 4])[np.random.default_rng(0).permutation(4)].reshape(2, 2).tolist()),
    ],
)
def test_transforms(text, expected):
    image = Image.fromarray(np.array([[1, 2], [3, 4]], dtype="uint8")).convert("RGB")
    for step in parse_transform(text):
        image = step(image)
    assert np.asarray(image)[..., 0].tolist() == expected
