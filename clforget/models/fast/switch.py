"""The one switch that turns off every shortcut in this package."""

import os

#: An environment variable, so that it reaches workers and torchrun's processes too.
VARIABLE = "CLFORGET_NO_PATCHES"


def patches_enabled() -> bool:
    return os.environ.get(VARIABLE, "0") in ("", "0")
