"""From a task's `data` key to a table for each split."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from clforget import hub
from clforget.errors import UserError, first_line, unknown, within
from clforget.scenario.data_config import SPLITS, DataConfig
from clforget.scenario.files import from_arrow, from_python, read_file
from clforget.scenario.table import Table
from clforget.source import Source

#: Well-known ids that hold only a loading script, which `datasets` no longer runs, and their Parquet copies.
CONVERTED = {"PolyAI/banking77": "legacy-datasets/banking77"}


def read_splits(
    data: DataConfig, wanted: Sequence[str], folder: Path, data_root: Path | None, *, images: bool = False
) -> dict[str, Table]:
    """The splits that exist. `wanted` are the columns that will be read."""
    named = {split: name for split in SPLITS if (name := getattr(data, split))}
    if data.builtin:
        return _pick({"train": _digits()}, named)
    if data.plugin:
        with within(f"source {data.source}"):
            return _pick(_from_plugin(data.plugin, folder), named)
    if data.hub:
        with within(data.hub):
            return _pick(_hub(data, data_root), named)
    return {split: read_file(folder / Path(name).expanduser(), wanted, data, split) for split, name in named.items()}


def _pick(available: Mapping[str, Table], named: Mapping[str, str]) -> dict[str, Table]:
    for name in named.values():
        if name not in available:
            raise unknown("split", name, available)
    usual = {split: split for split in ("train", "test") if split in available and split not in named.values()}
    return {split: available[name] for split, name in {**usual, **named}.items()}


def _from_plugin(source: Source, folder: Path) -> dict[str, Table]:
    try:
        splits = source.read(folder)
    except OSError as error:
        raise UserError(f"its rows cannot be read: {first_line(error)}") from error
    if not isinstance(splits, Mapping):
        raise UserError("read must return the splits by name, such as {'train': rows}.")
    return {name: from_python(rows, f"{source.name}, split {name}") for name, rows in splits.items()}


def _hub(data: DataConfig, data_root: Path | None) -> dict[str, Table]:
    import datasets

    assert data.hub is not None
    mirrored = data_root is not None and (data_root / data.hub).is_dir()
    source, revision = CONVERTED.get(data.hub, data.hub), data.revision
    if data_root and mirrored:
        source, revision = str(data_root / data.hub), None
    try:
        with _quiet(datasets, bars=not mirrored), nullcontext("") if mirrored else hub.reaching() as unreachable:
            splits = datasets.load_dataset(source, data.config, revision=revision)
    except ValueError as error:
        configs = [] if unreachable else datasets.get_dataset_config_names(source, revision=revision)
        if data.config is None and len(configs) > 1:
            raise UserError(f"add config, with one of: {', '.join(configs)}.") from None
        if configs and data.config is not None and data.config not in configs:
            raise unknown("config", data.config, configs) from None
        raise UserError(f"the data set cannot be loaded: {first_line(error)}") from error
    except Exception as error:  # the hub client has many errors, with no common base
        if "scripts are no longer supported" in str(error):
            raise UserError("this data set is a script, which is never run. Use a copy in Parquet or CSV.") from None
        nearby = ""
        if data_root is not None and not mirrored:
            mirror = [path.relative_to(data_root).as_posix() for path in sorted(data_root.glob("*/*/"))]
            nearby = f"\n  In {data_root}: {unknown('data set', data.hub, mirror)}"
        if unreachable:
            remedy = f"{unreachable}, or give --data-root a folder with a copy"
            raise UserError(f"the data set is not in the cache, and {remedy}.{nearby}") from None
        raise UserError(
            "the data set cannot be loaded. Check its id and the network, or give --data-root a folder with a "
            f"copy.\n  {first_line(error)}{nearby}"
        ) from error
    prefix = "/".join(filter(None, [data.hub, data.config]))
    return {name: from_arrow(split.data.table, f"{prefix}, split {name}") for name, split in splits.items()}


@contextmanager
def _quiet(datasets: Any, *, bars: bool) -> Iterator[None]:
    hide = not bars and datasets.is_progress_bar_enabled()
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()


@cache
def _digits() -> Table:
    """The 1,797 handwritten digits of 8×8 pixels that ship with scikit-learn (Alpaydin and Kaynak, 1998)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = []
    for pixels in (digits.images * 255 / 16).round().astype("uint8"):
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "PNG")
        images.append({"bytes": encoded.getvalue()})
    return Table("digits", {"image": images, "label": digits.target.tolist()}, range(len(images)))
