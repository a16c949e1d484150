"""From the paths that a scenario gives for a split to the files and folders that hold its rows."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from clforget.data.readers import conll
from clforget.data.readers.compression import format_of, is_hidden
from clforget.data.readers.image_formats import is_picture
from clforget.errors import UserError, unknown, within

#: The words by which `datasets` too knows a split in a file's or a folder's name.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
JSON = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLES = (".parquet", ".arrow", ".csv", ".tsv", *JSON, *WORKBOOKS, *conll.ENDINGS)
#: What `datasets`, Spark and the hub write beside the rows.
NOT_ROWS = re.compile(r"_.*|cache-.*\.arrow|(dataset_infos?|dataset_dict|state|config)\.json|(?i:readme|licen[cs]e).*")


class NoRows(UserError):
    """A path that leads to nothing, or to a folder without the split."""


def locate(folder: Path, names: Sequence[str], split: str, *, images: bool) -> list[Path]:
    """Each is a file, a saved `Dataset`, or a folder of images. `names` start from `folder`."""
    found: dict[Path, Path] = {}
    for path in (path for name in names for path in _matches(folder, name)):
        with within(path):
            for part in _pick(_splits_in(path, images=images), split, path):
                found.setdefault(part.resolve(), part)
    return list(found.values())


def splits_of(folder: Path, names: Sequence[str], *, images: bool) -> set[str]:
    """Those that each of `names` has, as a whole data set does."""
    paths = (path for name in names for path in _matches(folder, name))
    held = [_splits_in(path, images=images) for path in paths]
    return set.intersection(*(set(splits) if "train" in splits else set() for splits in held))


def is_lost(folder: Path, names: Sequence[str], split: str) -> bool:
    def lacks_rows(images: bool) -> bool:
        try:
            locate(folder, names, split, images=images)
        except (UserError, OSError) as error:
            return isinstance(error, NoRows)
        return False

    return lacks_rows(images=False) and lacks_rows(images=True)


def is_saved(path: Path) -> bool:
    """Whether it is a `Dataset` that `save_to_disk` wrote."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def saved_splits(path: Path) -> dict[str, Path]:
    """Those of a saved `DatasetDict`, or of `Dataset`s that were saved side by side."""
    return {child.name: child for child in subfolders(path) if is_saved(child)}


def subfolders(path: Path) -> list[Path]:
    return [child for child in sorted(path.iterdir()) if child.is_dir() and not is_hidden(Path(child.name))]


def files_in(folder: Path) -> list[Path]:
    """At any depth, but for hidden ones. A subfolder may be a link."""
    entries = sorted(folder.iterdir())
    files = (file for entry in entries for file in (sorted(entry.rglob("*")) if entry.is_dir() else [entry]))
    return [file for file in files if not file.is_dir() and not is_hidden(file.relative_to(folder))]


def is_metadata(file: Path) -> bool:
    """As in the image folders of `datasets`."""
    return file.name.lower().startswith("metadata.") and format_of(file) in TABLES


def _matches(folder: Path, name: str) -> list[Path]:
    pattern = Path(name).expanduser()
    path = folder / pattern
    if os.path.exists(path):  # noqa: PTH110  # Path.exists raises for a name that is too long
        return [path]
    if not glob.has_magic(name):
        raise NoRows(str(unknown("file", str(path), map(str, sorted(path.parent.glob("*"))))))
    matches = sorted(folder / match for match in glob.glob(str(pattern), root_dir=folder, recursive=True))  # noqa: PTH207
    # With **, a folder matches as well as what is in it.
    parents = {parent for match in matches for parent in match.parents}
    matches = [match for match in matches if match not in parents and not _is_beside_rows(match)]
    if not matches:
        raise NoRows(f"no file matches {path}.")
    return matches


def _is_beside_rows(path: Path) -> bool:
    return bool(NOT_ROWS.fullmatch(path.name)) and format_of(path) in ("", ".arrow", ".json", ".md", ".txt")


def _splits_in(path: Path, *, images: bool) -> Mapping[str, list[Path]]:
    """The parts of each split. Those whose names do not say come under the empty name."""
    if not path.is_dir() or is_saved(path):
        return {"": [path]}
    if saved := saved_splits(path):
        # Unless they are shards, each is a split: validation_matched and validation_mismatched are not one.
        if (path / "dataset_dict.json").exists():
            return {_split_called(name, saved): [child] for name, child in saved.items()}
        return _by_split(saved.values(), path)
    files = files_in(path)
    tables = [file for file in files if format_of(file) in TABLES and not _is_beside_rows(file)]
    if images:
        packed = any(format_of(file) in (".parquet", ".arrow") and not is_metadata(file) for file in tables)
        return _by_split(tables, path) if packed or not any(map(is_picture, files)) else _image_splits(path)
    texts = [file for file in files if format_of(file) == ".txt" and not _is_beside_rows(file)]
    return _by_split(tables or texts, path)


def _image_splits(root: Path) -> Mapping[str, list[Path]]:
    """A class too may be called train, so it takes more than one name to make a folder a split."""
    root = _unwrapped(root)
    folders = subfolders(root)
    splits = _by_split(folders, root)
    nested = all(subfolders(folder) or any(map(is_metadata, folder.iterdir())) for folder in folders)
    plainly = {SPLIT_WORDS.get(folder.name.lower()) for folder in folders} - {None}
    only_splits = "" not in splits and (len(splits) > 1 or (nested and splits.keys() != {"validation"}))
    if folders and (only_splits or {"train"} < plainly):
        return {split: list(map(_unwrapped, parts)) for split, parts in splits.items() if split}
    if len(folders) == 1 and not any(map(is_metadata, root.iterdir())):  # as an archive is often unpacked
        inner = _image_splits(folders[0])
        return {"": [root]} if "" in inner else inner
    return {"": [root]}


def _unwrapped(folder: Path) -> Path:
    """`train/train/cat`, from an archive that was unpacked into a folder of its name, has no label train."""
    inner = folder / folder.name
    return inner if subfolders(folder) == [inner] and subfolders(inner) else folder


def _split_called(name: str, others: Iterable[str]) -> str:
    usual = SPLIT_WORDS.get(name.lower(), name)
    return name if usual in others else usual


def _by_split(paths: Iterable[Path], root: Path) -> Mapping[str, list[Path]]:
    splits = defaultdict(list)
    for path in paths:
        words = re.findall("[a-z]+", path.relative_to(root).as_posix().lower())
        splits[next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), "")].append(path)
    return dict(splits)


def _pick(splits: Mapping[str, list[Path]], split: str, path: Path) -> list[Path]:
    remedy = f"Name the files or the folder that hold the {split} rows, as in {path.name}/NAME*."
    if not splits:
        raise NoRows("the folder holds nothing that this kind of task reads. Is the path right, and the task's kind?")
    if "" in splits and len(splits) > 1:
        named = next(parts[0] for name, parts in splits.items() if name)
        raise UserError(f"the name {named.name} says which split it is, and {splits[''][0].name} does not. {remedy}")
    only = next(iter(splits)) if len(splits) == 1 else None
    if only is not None and (not only or "train" not in (only, split)):  # validation rows may serve as test rows
        parts = splits[only]
    elif split in splits:
        parts = splits[split]
    else:
        raise NoRows(f"it has no {split} split, only {', '.join(splits)}. {remedy}")
    # The same rows in two formats would count twice.
    if len(formats := sorted({format_of(part) for part in parts if part.is_file()})) > 1:
        raise UserError(f"it has both {formats[0]} and {formats[1]} files. {remedy}")
    return parts
