"""What may leave the results folder. Only what is known to hold no example's text does."""

import json
import re
import traceback
from pathlib import Path

from clforget.errors import Diverged, cause_of
from clforget.tracking.atomic_io import write_text

#: These hold only names and numbers, as do the plots.
TABLES = ("table.csv", "table.tex")
WITHHELD = "Its message is left out, since it may quote an example. The command printed it."
HOOK_NOTE = re.compile(r"This was raised in \w+ of the strategy \S+")


def redacted_file(file: Path, folder: Path) -> Path | None:
    """The file, or a copy in `folder` without its examples. None if it cannot be had without them."""
    if file.suffix == ".png" or file.name in TABLES:
        return file
    redact = {"results.json": _results, "report.html": _report}.get(file.name)
    return write_text(folder / file.name, redact(file.read_text(encoding="utf-8"))) if redact else None


def redacted_error(error: BaseException) -> str:
    """Why a run failed. A message is given only if it is written out in the code that raised it."""
    literals = [value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_code.co_consts]
    is_literal = all(isinstance(part, str) and part in literals for part in error.args) and (
        str(error) in ("", *error.args, *map(repr, error.args))
    )
    notes = getattr(error, "__notes__", [])
    if isinstance(error, Diverged) or (is_literal and all(map(HOOK_NOTE.fullmatch, notes))):
        return cause_of(error)
    return " ".join([redacted_cause(cause_of(error)), *filter(HOOK_NOTE.fullmatch, notes)])


def redacted_cause(cause: str) -> str:
    """The kind of failure alone, where only its text is at hand."""
    if known := re.search("training diverged|^out of memory", cause):
        return f"{known[0]}."
    kind = re.match(r"[A-Z]\w*(Error|Exception|Exit|Interrupt)\b", cause)
    return f"{kind[0] if kind else 'An error'}. {WITHHELD}"


def _results(text: str) -> str:
    content = json.loads(text)
    for run in content["runs"]:
        run["samples"] = {}
    for failure in content.get("failed", []):
        failure["cause"] = redacted_cause(failure["cause"])
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


def _report(text: str) -> str:
    from bs4 import BeautifulSoup

    page = BeautifulSoup(text, "html.parser")
    for element in page.select("#examples, .cause"):
        element.extract()
    return str(page)
