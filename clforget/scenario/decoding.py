"""Text files, in the encodings that editors and spreadsheets save."""

import logging
from pathlib import Path

from bs4 import UnicodeDammit

log = logging.getLogger(__name__)


def read_text(file: Path) -> str:
    """A byte order mark decides, then valid UTF-8. Guessing by how the text looks misreads short files."""
    decoded = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if decoded.original_encoding and not decoded.original_encoding.startswith("utf"):
        log.warning("%s is not UTF-8, and was read as %s", file, decoded.original_encoding)
    return decoded.unicode_markup or ""
