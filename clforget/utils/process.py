"""The process's memory and cores."""

import atexit
import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Speed up the whole process. The command line does this; the Python API leaves it to its caller."""
    # Our libraries make millions of objects as they are imported, which the collector would walk again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # or they would all be walked once more, for a second, on the way out
    # glibc hands large blocks back to the kernel, so each step would fault its gradients in anew.
    if platform.libc_ver()[0] == "glibc":
        for threshold in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, 2**30)
    # oneDNN keeps code for the last 1,024 shapes, which is up to 1 GB, and batches of text keep bringing new ones.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_free_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
