"""Choosing where to train."""

import logging
import os
import re
import subprocess
from contextlib import suppress
from functools import cache

import torch

from clforget.errors import UserError
from clforget.utils import distributed

log = logging.getLogger(__name__)

REMEDY = "Install a build of torch for this GPU and its driver, from https://pytorch.org/get-started."


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"unknown device {name!r}. Valid: auto, cpu, cuda, cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available() and not _idle_gpu()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if device.index is None and distributed.under_torchrun():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if (obstacle := _obstacle(device)) and name == "auto":
        log.warning("training on the CPU, since %s. %s", obstacle, REMEDY)
        return torch.device("cpu")
    if obstacle:
        raise UserError(f"{obstacle}. {REMEDY}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"there is no device {str(device)!r} on this machine. Use auto or cpu.")
    return device


def _obstacle(device: torch.device) -> str | None:
    """Why torch cannot use a GPU that is there."""
    build = f"torch {torch.__version__} is built " + (
        f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    )
    if not torch.cuda.is_available():
        return f"this machine's {gpu} cannot be used: {build}" if (gpu := _idle_gpu()) else None
    built_for = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    if built_for and (device.index or 0) < torch.cuda.device_count():
        major, minor = torch.cuda.get_device_capability(device)
        if 10 * major + minor < min(built_for):
            return f"this machine's {torch.cuda.get_device_name(device)} cannot be used: {build} and newer GPUs"
    return None


@cache
def _idle_gpu() -> str | None:
    """Its name and its driver, unless the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0") not in ("", "-1"):
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
            listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
            name, driver = listed.partition("\n")[0].rsplit(", ", 1)
            return f"{name}, with driver {driver},"
    return None


def autocast_type(device: torch.device) -> str:
    """`meta`, on which tests try the GPU's path, has no autocast."""
    return "cuda" if device.type == "cuda" else "cpu"
