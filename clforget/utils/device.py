"""Choosing where to train."""

import os
import re

import torch

from clforget.errors import UserError
from clforget.utils import distributed


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise UserError(f"unknown device {name!r}. Valid: auto, cpu, cuda, cuda:N.")
    if name == "cuda" and distributed.under_torchrun():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"there is no device {name!r} on this machine. Use auto or cpu.")
    return device
