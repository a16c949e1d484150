"""A copy of the base model's small files, so that editing them later changes no finished run."""

import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from clforget.hashing import digest
from clforget.models.fetching import recorded
from clforget.tracking.files import replacing, write_json

FORMAT = 1
FOLDER = "base"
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
    if not (folder / "files.json").exists():
        for name, file in files.items():
            with replacing(folder / name) as temporary:
                shutil.copyfile(file, temporary)
        write_json(folder / "files.json", FORMAT, {"files": list(files)})
    return key


def as_recorded(out: Path, about: Mapping[str, Any], source: Mapping[str, Any]) -> AbstractContextManager[None]:
    """A block in which the model at `source` has the files that a run had. `about` describes one of its checkpoints."""
    key = source.get("files") or about.get("base_files")
    if not key or key == _key(_files(source)):
        return nullcontext()
    return recorded(source["id"], out / FOLDER / Path(key).name)


def _key(files: Mapping[str, Path]) -> str:
    return digest(list(files), *(file.read_bytes() for file in files.values()))


def _files(source: Mapping[str, Any]) -> dict[str, Path]:
    """By their place in the copy. Each class finds its kind of model in the configuration, so each gets that too."""
    if (folder := _folder(source)) is None:
        return {}
    files: dict[str, Path] = {}
    for reader, patterns in PATTERNS.items():
        if found := [file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file()]:
            files |= {
                f"{reader}/{file.relative_to(folder).as_posix()}": file for file in [*found, *folder.glob(CONFIG)]
            }
    return files


def _folder(source: Mapping[str, Any]) -> Path | None:
    if Path(source["id"]).is_dir():
        return Path(source["id"])
    try:
        cached = try_to_load_from_cache(source["id"], CONFIG, revision=source["revision"])
    except ValueError:  # a folder that is gone, which loading reports
        return None
    return Path(cached).parent if isinstance(cached, str) else None
