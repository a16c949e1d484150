"""Text files, in the encodings that editors and spreadsheets save."""

from pathlib import Path

import charset_normalizer

from clforget.errors import UserError


def read_text(file: Path) -> str:
    # With no threshold, odd-looking text, such as code or tweets, is not taken for a sign of a wrong encoding.
    match = charset_normalizer.from_path(file, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=float("inf"))
    text = match.best()
    if text is None:
        raise UserError("this is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(text)
