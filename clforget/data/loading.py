"""From a task's `data` key to a table for each split."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clforget.data.built_in import DATA_SETS
from clforget.data.readers.arrow import from_arrow, read_saved
from clforget.data.readers.files import from_python, readable
from clforget.data.readers.paths import is_saved, locate, saved_splits, splits_of, subfolders
from clforget.data.readers.shards import read_parts
from clforget.data.source import Source
from clforget.data.table import SPLITS, Table
from clforget.errors import UserError, first_line, unknown, within
from clforget.utils import hub

if TYPE_CHECKING:
    from clforget.scenario.data_schema import DataConfig

#: Well-known ids that hold only a loading script, which `datasets` no longer runs, and their Parquet copies.
CONVERTED = {"PolyAI/banking77": "legacy-datasets/banking77"}


def read_splits(
    data: DataConfig, wanted: Sequence[str], folder: Path, data_root: Path | None, *, images: bool = False
) -> dict[str, Table]:
    """The splits that exist. `wanted` are the columns that will be read, and for `images` the first holds them."""
    named = {split: names[0] for split, names in data.splits.items()}
    if data.builtin:
        splits = DATA_SETS[data.builtin]()
        if isinstance(splits, Table):
            return _pick({"train": splits}, named)
        return _pick(splits, {split: split for split in splits if split not in named.values()} | named)
    if data.plugin:
        with within(f"source {data.source}"):
            return _pick(_from_plugin(data.plugin, folder), named)
    if data.hub:
        with within(data.hub):
            return _pick(_hub(data, data_root), named)
    with readable():
        located = _located(data, folder, images=images)
        return {split: read_parts(paths, wanted, data, split, images=images) for split, paths in located.items()}


def _located(data: DataConfig, folder: Path, *, images: bool) -> dict[str, list[Path]]:
    """A folder with a whole data set brings its other splits, unless the scenario has another use for their files."""
    located = {split: locate(folder, names, split, images=images) for split, names in data.splits.items()}
    used = {path.resolve() for paths in located.values() for path in paths}
    whole = data.splits.get("train")
    for split in SPLITS:
        if whole and split not in located and split in splits_of(folder, whole, images=images):
            paths = locate(folder, whole, split, images=images)
            if used.isdisjoint(path.resolve() for path in paths):
                located[split] = paths
    return located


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
    prefix = "/".join(filter(None, [data.hub, data.config]))
    if saved := _saved(Path(source), data.config):
        return {name: read_saved(path, f"{prefix}, split {name}") for name, path in saved.items()}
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
    return {name: from_arrow(split.data.table, f"{prefix}, split {name}") for name, split in splits.items()}


def _saved(folder: Path, config: str | None) -> dict[str, Path]:
    """The splits, if `save_to_disk` wrote them. `load_dataset` would take what `map` has cached there for more rows."""
    if not os.path.isdir(folder):  # noqa: PTH112  # Path.is_dir raises for a name that is too long
        return {}
    configs = {child.name: _saved_splits(child) for child in subfolders(folder)}
    configs = {name: splits for name, splits in configs.items() if splits}
    if config is None and (splits := _saved_splits(folder)):
        return splits
    if config is None and len(configs) > 1:
        raise UserError(f"add config, with one of: {', '.join(configs)}.")
    if config is not None and config not in configs and (configs or is_saved(folder)):
        raise unknown("config", config, [] if (folder / "dataset_dict.json").exists() else configs)
    return configs.get(config or next(iter(configs), ""), {})


def _saved_splits(folder: Path) -> dict[str, Path]:
    return {"train": folder} if is_saved(folder) else saved_splits(folder)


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
