"""How much memory a stretch of work takes at its peak."""

import threading
from types import TracebackType
from typing import Self

import psutil
import torch

from clforget.utils.process import release_free_memory

SECONDS_BETWEEN_LOOKS = 0.01


class MemoryMeter:
    """`growth` is the most that was in use in the block, beyond what was when it began.

    On a GPU that is torch's own count. On a CPU it is the process's resident memory, looked at from a thread.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.growth = 0

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self._start = torch.cuda.memory_allocated(self._device)
        else:
            release_free_memory()  # or this run would fit, unseen, in what the last one freed
            self._start = psutil.Process().memory_info().rss
            self._watcher.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._device.type == "cuda":
            self.growth = torch.cuda.max_memory_allocated(self._device) - self._start
        else:
            self._done.set()
            self._watcher.join()

    def _watch(self) -> None:
        process, done = psutil.Process(), False
        while not done:
            done = self._done.wait(SECONDS_BETWEEN_LOOKS)
            self.growth = max(self.growth, process.memory_info().rss - self._start)
