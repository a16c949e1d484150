"""A copy of the base model's small files, so that editing them later changes no finished run."""

import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from clforget.errors import Damaged
from clforget.models.loading.hub_files import loading, recorded
from clforget.models.loading.saved_model import READER_FILES, location_for
from clforget.tracking.atomic_io import read_json, replacing, write_json
from clforget.utils.hashing import digest

FORMAT = 1
FOLDER, LIST = "base", "files.json"
CONFIG = "config.json"
#: By the class that reads them. None is code.
PATTERNS = {
    "AutoConfig": [CONFIG],
    "GenerationConfig": ["generation_config.json"],
    "AutoImageProcessor": ["preprocessor_config.json", "processor_config.json"],
    "AutoTokenizer": [
        *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt"),
        *("merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken", "tekken.json"),
        *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    ],
}


def keep_base_files(out: Path, source: Mapping[str, Any]) -> str:
    """Returns the name of the copy, which is a hash of its content."""
    files = _files(source)
    folder = out / FOLDER / (key := _key(files))
    if not _is_whole(folder):
        for name, file in files.items():
            with replacing(folder / name) as temporary:
                shutil.copyfile(file, temporary)
        write_json(folder / LIST, FORMAT, {"files": list(files)})
    return key


def as_recorded(out: Path, about: Mapping[str, Any], source: Mapping[str, Any]) -> AbstractContextManager[None]:
    """A block in which the model at `source` has the files that a run had. `about` describes one of its checkpoints."""
    key = source.get("files") or about.get("base_files")
    if not key or key == _key(_files(source)):
        return nullcontext()
    if not _is_whole(folder := out / FOLDER / Path(key).name):
        raise Damaged(
            f"the configuration, tokenizer or processor of {source['id']} has changed since the run, and its copy "
            f"in {folder} is missing or damaged. Restore either."
        )
    return recorded(source["id"], folder)


def names_in(out: Path, key: str | None) -> list[str]:
    """The files of one copy. Format 1 made none."""
    files = (out / FOLDER / Path(key).name).rglob("*") if key else ()
    return [file.relative_to(out).as_posix() for file in files if file.is_file()]


def _is_whole(folder: Path) -> bool:
    try:
        return _key({name: folder / name for name in read_json(folder / LIST, FORMAT)["files"]}) == folder.name
    except (Damaged, OSError):
        return False


def _key(files: Mapping[str, Path]) -> str:
    return digest(list(files), *(file.read_bytes() for file in files.values()))


def _files(source: Mapping[str, Any]) -> dict[str, Path]:
    """By their place in the copy. Each class finds its kind of model in the configuration, so each gets that too."""
    files: dict[str, Path] = {}
    with loading(source["id"]):
        config = location_for("AutoConfig", source["id"], source["revision"]).file(CONFIG)
        for reader, patterns in PATTERNS.items():
            own = location_for(reader, source["id"], source["revision"]).file(*READER_FILES[reader] or patterns)
            if own and config:
                found = [file for pattern in patterns for file in sorted(own.parent.glob(pattern)) if file.is_file()]
                files |= {f"{reader}/{file.relative_to(own.parent).as_posix()}": file for file in found}
                files[f"{reader}/{CONFIG}"] = config
    return files
