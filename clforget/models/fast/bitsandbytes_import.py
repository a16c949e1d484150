"""On some CPUs, importing bitsandbytes fetches native code from the hub. PEFT imports it whenever it is installed."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch


def import_bitsandbytes() -> Any:
    """Without that code, which we do not use. None if it is not installed."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return sys.modules.get("bitsandbytes")
    kernels, log = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # so that importing it fails
    try:
        with patch.object(log, "disabled", True):
            return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
