import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from test_shards import task_of

import clforget
from clforget import UserError
from clforget.data.images import as_rgb, open_image

RAMP = np.arange(256).reshape(16, 16)


def draw(*names):
    """Each picture is of its own grey, which is returned by its name."""
    greys = {name: 20 * number for number, name in enumerate(names)}
    for name, grey in greys.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (grey,) * 3).save(name, None if name.endswith(".heic") else "PNG")
    return greys


def seen(data, **keys):
    """For each split, each picture's position among those drawn, and its label."""

    def position(rows, row):
        return round(np.mean(open_image(rows, row)) / 20)

    splits = task_of(data, kind="image-classification", **keys).splits
    return {
        split: [(position(rows, row), label) for row, label in enumerate(rows.targets)]
        for split, rows in splits.items()
    }


def test_a_root_with_a_folder_for_each_split():
    draw("pets/train/cat/1.png", "pets/train/dog/1.png", "pets/test/cat/1.png", "pets/test/dog/1.png")
    expected = {"train": [(0, "cat"), (1, "dog")], "test": [(2, "cat"), (3, "dog")]}
    assert seen({"train": "pets"}) == expected
    assert seen({"train": "pets", "test": "pets"}) == expected
    assert seen({"train": "pets/train/*/*.png", "test": "pets/test"}) == expected


def test_the_folders_that_unpacking_adds_are_no_labels():
    draw(*(f"zip/pets/{split}/{split}/{label}/1.png" for split in ("train", "test") for label in ("cat", "dog")))
    expected = {"train": [(0, "cat"), (1, "dog")], "test": [(2, "cat"), (3, "dog")]}
    assert seen({"train": "zip"}) == seen({"train": "zip/pets/train", "test": "zip/pets/test"}) == expected


@pytest.mark.parametrize("labels", [("bus", "train"), ("invalid", "valid"), ("bullet_train", "cat", "test_tube")])
def test_a_label_may_be_called_as_a_split_is(labels):
    draw(*(f"a/{label}/1.png" for label in labels))
    assert seen({"train": "a", "test": "a"})["train"] == list(enumerate(labels))


@pytest.mark.parametrize("layout", ["in each split", "JSON Lines", "one for all splits"])
def test_metadata_gives_the_labels(layout):
    labels = {"train/x/1.png": "007", "train/x/2.png": "NA", "test/3.png": "NA", "test/4.png": "007"}
    draw(*(f"set/{name}" for name in labels))
    for folder in [""] if layout == "one for all splits" else ["train/", "test/"]:
        rows = [(name.removeprefix(folder), label) for name, label in labels.items() if name.startswith(folder)]
        if layout == "JSON Lines":
            lines = [json.dumps({"file_name": name, "kind": label}) for name, label in rows]
            Path("set", folder, "metadata.jsonl").write_text("\n".join(lines))
        else:
            Path("set", folder, "metadata.csv").write_text("\n".join(map(",".join, [("file_name", "kind"), *rows])))
    expected = {"train": [(0, "007"), (1, "NA")], "test": [(2, "NA"), (3, "007")]}
    assert seen({"train": "set"}, target="kind") == expected
    draw("set/train/unlisted.png")
    with pytest.raises(UserError, match="1 pictures have no row in metadata.*unlisted.png"):
        seen({"train": "set"}, target="kind")


def test_metadata_without_labels_adds_columns_to_the_folders_labels():
    draw("a/cat/1.png", "a/cat/2.png", "a/dog/1.png")
    Path("a/metadata.csv").write_text("file_name,site\ndog/1.png,north\ncat/1.png,south\ncat/2.png,north\n")
    assert seen({"train": "a", "test": "a"}, where={"site": "north"})["train"] == [(2, "dog"), (1, "cat")]


def test_each_tables_paths_start_from_its_own_folder():
    draw("north/1.png", "south/1.png")
    for site in ("north", "south"):
        Path(site, "rows.csv").write_text(f"image,label\n1.png,{site}\n")
    assert seen({"train": "*/rows.csv", "test": "*/rows.csv"})["train"] == [(0, "north"), (1, "south")]


def test_pictures_from_a_phone_or_with_an_odd_ending_are_read():
    draw("a/cat/1.png", "a/dog/1.png", "a/fox/1", "a/fox/2.jpg_large")
    pillow_heif.from_pillow(Image.open("a/dog/1.png").convert("RGB")).save("a/dog/1.heic")
    Path("a/dog/1.png").unlink()
    assert "HEIF" not in Image.OPEN  # the caller's Pillow stays as it was
    assert seen({"train": "a", "test": "a"})["train"] == [(0, "cat"), (1, "dog"), (2, "fox"), (3, "fox")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dog/1.svg", "dog/1.svg: this is not an image that can be read"),
        ("cat/2.cr2", "cat/2.cr2: this is not an image that can be read"),
        ("dog/1.pdf", "the label dog has no pictures"),
        ("loose.png", "loose.png has no label"),
        ("labels.csv", "every image would have the label cat"),
    ],
)
def test_no_picture_or_label_is_left_out(name, message):
    draw("a/cat/1.png")
    Path("a", name).parent.mkdir(exist_ok=True)
    Path("a", name).write_text("<svg/>")
    with pytest.raises(UserError, match=message):
        seen({"train": "a", "test": "a"})


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [("int32", 1), ("uint16", 1), ("uint16", 4095 / 255), ("uint16", 257), ("float32", 1), ("float32", 1 / 255)],
)
def test_grey_is_the_same_in_any_type_and_range(dtype, factor):
    image = Image.fromarray(np.round(RAMP * factor, 0 if "int" in dtype else 7).astype(dtype))
    assert np.array_equal(np.asarray(as_rgb(image))[..., 0], RAMP)


def test_16_bits_keep_their_high_byte():
    every = np.arange(2**16, dtype="uint16").reshape(256, 256)
    assert np.array_equal(np.asarray(as_rgb(Image.fromarray(every)))[..., 0], every >> 8)


def test_a_dark_image_among_bright_ones_stays_dark(dinov2_folder):
    for label, pixels in {"bright": RAMP, "dark": RAMP // 20}.items():
        Path("a", label).mkdir(parents=True)
        Image.fromarray(pixels.astype("uint8")).save(f"a/{label}/8.png")
        Image.fromarray((pixels * 257).astype("uint16")).save(f"a/{label}/16.png")
    task = {"kind": "image-classification", "data": {"train": "a", "test": "a"}}
    dataset = clforget.benchmark({"model": dinov2_folder, "tasks": [task]}).train_stream[0].dataset
    assert dataset[0][0].equal(dataset[1][0])
    assert dataset[2][0].equal(dataset[3][0])


@pytest.mark.parametrize("pixels", [RAMP / 128 - 1, RAMP * np.nan, RAMP * 1e3, RAMP / 100])
def test_numbers_in_no_known_range_are_refused(pixels):
    Path("a/cat").mkdir(parents=True)
    Image.fromarray(pixels.astype("float32")).save("a/cat/1.tiff")
    with pytest.raises(UserError, match="cat/1.tiff: .*Scale the images so that 0 is black"):
        task_of({"train": "a", "test": "a"}, kind="image-classification")


def test_colours_that_leave_most_of_16_bits_empty_are_refused():
    def png(value):
        chunks = [b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)]
        chunks += [b"IDAT" + zlib.compress(struct.pack(">B3H", 0, value, value, value)), b"IEND"]
        framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        return b"\x89PNG\r\n\x1a\n" + b"".join(framed)

    Path("a/cat").mkdir(parents=True)
    Path("a/cat/1.png").write_bytes(png(4095))
    with pytest.raises(UserError, match="cat/1.png: .*would be black"):
        seen({"train": "a", "test": "a"})
    Path("a/cat/2.png").write_bytes(png(200 * 257))
    assert seen({"train": "a", "test": "a"})["train"] == [(1, "cat"), (10, "cat")]
