"""The results of one measurement, kept in `results/` so that it can stop and go on, and their tables in Markdown."""

import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

import clforget
from clforget.tracking.atomic_io import locked, write_text

RESULTS = Path(__file__).parent / "results"
FORMAT = 1
SEEDS = (0, 1, 2)


class NotMeasured(Exception):
    """A table needs a result that has not been recorded."""


class Record:
    """Without `measures`, it only reads."""

    def __init__(self, name: str, *, measures: bool = True, folder: Path = RESULTS) -> None:
        self.name, self._file, self._measures = name, folder / f"{name}.json", measures
        self._used: dict[str, dict[str, Any]] = {}

    def __call__(self, key: str, measure: Callable[[], Any]) -> Any:
        """What `measure` returns. It is called only if nothing is recorded under `key`."""
        if key not in self._entries():
            if not self._measures:
                raise NotMeasured(key)
            print(f"{self.name}: {key}", flush=True)
            started, value = time.perf_counter(), measure()
            about = {"seconds": round(time.perf_counter() - started), "machine": machine(), "date": str(date.today())}
            with locked(self._file.parent):
                entries = {**self._entries(), key: {"value": value, **about, "version": clforget.__version__}}
                write_text(self._file, json.dumps({"format": FORMAT, "entries": entries}, indent=1) + "\n")
        self._used[key] = self._entries()[key]
        return self._used[key]["value"]

    def provenance(self) -> str:
        """Of the results that have been asked for."""
        machines = " and ".join(dict.fromkeys(entry["machine"] for entry in self._used.values()))
        minutes = max(1, round(sum(entry["seconds"] for entry in self._used.values()) / 60))
        return f"`make figures ONLY={self.name}` measured this in {minutes} min, on {machines}."

    def _entries(self) -> dict[str, dict[str, Any]]:
        return json.loads(self._file.read_text("utf-8"))["entries"] if self._file.exists() else {}


def machine() -> str:
    if torch.cuda.is_available():
        return f"one {torch.cuda.get_device_name()}"
    threads = torch.get_num_threads()
    return f"{threads} core{'s' * (threads > 1)} of an {torch.cpu.get_capabilities()['cpu_name']}"


def data_root() -> Path:
    if "CLFORGET_DATA_ROOT" not in os.environ:
        raise SystemExit("Set CLFORGET_DATA_ROOT to the folder of the data. docs/development.md says what it holds.")
    return Path(os.environ["CLFORGET_DATA_ROOT"])


def spread(values: Iterable[float], scale: float = 100, digits: int = 1) -> str:
    """The mean ± the standard deviation over seeds."""
    scaled = [scale * value for value in values]
    mean = f"{fmean(scaled):.{digits}f}".replace("-", "−")
    return f"{mean} ± {stdev(scaled):.{digits}f}" if len(scaled) > 1 else mean


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    first, *others = (f"| {' | '.join(cells)} |" for cells in [header, *rows])
    return "\n".join([first, rule, *others])
