"""The scenarios that come with clforget."""

from importlib import resources
from pathlib import Path


def bundled() -> dict[str, Path]:
    files = sorted(Path(str(resources.files("clforget_scenarios"))).glob("*.yaml"))
    return {file.stem: file for file in files}
