"""What a base model has written is kept for the process and, if no user's text went into it, for later commands."""

import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from clforget.models.base import Pretrained
from clforget.models.text.tokenized import Teacher
from clforget.utils import distributed
from clforget.utils.dry_run import is_dry_run

log = logging.getLogger(__name__)

#: In the files' names. Another format's are left alone, and the samples are written again.
FORMAT = 1


class Sample(NamedTuple):
    prompt: np.ndarray
    answer: np.ndarray
    teacher: Teacher


_kept: WeakKeyDictionary[Pretrained, dict[str, list[Sample]]] = WeakKeyDictionary()


def cached(model: Pretrained, key: str, write: Callable[[], list[Sample]], *, on_disk: bool) -> list[Sample]:
    def find() -> list[Sample]:
        kept = _kept.setdefault(model, {})
        if key not in kept:
            kept[key] = _from_disk(key, write) if on_disk else write()
        return kept[key]

    return write() if is_dry_run() else distributed.run_on_main(find)


def _from_disk(key: str, write: Callable[[], list[Sample]]) -> list[Sample]:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    file = Path(HF_ASSETS_CACHE, "clforget", f"samples-{FORMAT}-{key}.safetensors")
    with suppress(OSError, SafetensorError, KeyError):
        return _load(file)
    samples = write()
    try:
        _save(samples, file)
    except (OSError, SafetensorError) as error:
        log.warning("the model's samples cannot be cached in %s, so each command writes them: %s", file.parent, error)
    return samples


def _save(samples: list[Sample], file: Path) -> None:
    arrays = {
        f"{number}.{name}": array
        for number, sample in enumerate(samples)
        for name, array in {"prompt": sample.prompt, "answer": sample.answer, **sample.teacher._asdict()}.items()
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(f".{uuid.uuid4().hex}")
    try:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, unfinished)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def _load(file: Path) -> list[Sample]:
    arrays = load_file(file)
    return [
        Sample(arrays[f"{n}.prompt"], arrays[f"{n}.answer"], Teacher(arrays[f"{n}.tokens"], arrays[f"{n}.logits"]))
        for n in range(len(arrays) // 4)
    ]
