"""What a base model has written is kept for the process and, if no user's text went into it, for later commands."""

import logging
import uuid
from collections.abc import Callable, Mapping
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


def kept_for(model: Pretrained) -> dict[str, list[Sample]]:
    return _kept.setdefault(model, {})


def cached(model: Pretrained, key: str, write: Callable[[], list[Sample]], *, on_disk: bool) -> list[Sample]:
    def find() -> list[Sample]:
        kept = kept_for(model)
        if key not in kept:
            kept[key] = _from_disk(key, write) if on_disk else write()
        return kept[key]

    return write() if is_dry_run() else distributed.run_on_main(find)


def _from_disk(key: str, write: Callable[[], list[Sample]]) -> list[Sample]:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    file = Path(HF_ASSETS_CACHE, "clforget", f"samples-{FORMAT}-{key}.safetensors")
    with suppress(OSError, SafetensorError, KeyError):
        return from_arrays(load_file(file))
    samples = write()
    try:
        _save(samples, file)
    except (OSError, SafetensorError) as error:
        log.warning("the model's samples cannot be cached in %s, so each command writes them: %s", file.parent, error)
    return samples


def as_arrays(samples: list[Sample]) -> dict[str, np.ndarray]:
    return {
        f"{number}.{name}": np.ascontiguousarray(array)
        for number, sample in enumerate(samples)
        for name, array in {"prompt": sample.prompt, "answer": sample.answer, **sample.teacher._asdict()}.items()
    }


def from_arrays(arrays: Mapping[str, np.ndarray]) -> list[Sample]:
    return [
        Sample(arrays[f"{n}.prompt"], arrays[f"{n}.answer"], Teacher(arrays[f"{n}.tokens"], arrays[f"{n}.logits"]))
        for n in range(len(arrays) // 4)
    ]


def _save(samples: list[Sample], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(f".{uuid.uuid4().hex}")
    try:
        save_file(as_arrays(samples), unfinished)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
