"""A file's bytes as text, in the encodings that editors and spreadsheets save."""

import logging
from pathlib import Path

import chardet

from clforget.errors import UserError

log = logging.getLogger(__name__)

WESTERN = "cp1252"
#: Those of old Macs and of DOS, for the same languages.
OLD_WESTERN = ("mac-roman", "cp850")
#: Below this, chardet's choice is no better than chance.
LEAST_CONFIDENCE = 0.02
#: Among all that chardet knows, a short French file is Urdu, and one with a pound sign is Greek from DOS.
LIKELY_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *OLD_WESTERN,
    *("koi8-r", "koi8-u", "euc-jp", "gb18030", "big5", "iso8859-2", "iso8859-5", "iso8859-7"),
    *(f"cp{page}" for page in (866, 874, 932, 949, *range(1250, 1259))),
]
NOT_TEXT = "Give a workbook its own ending, unpack an archive, or save the text as UTF-8."


def read_text(file: Path) -> str:
    return decode(file.read_bytes(), str(file))


def decode(content: bytes, origin: str, encoding: str | None = None) -> str:
    """Without an `encoding`, valid UTF-8 is UTF-8, and chardet names anything else. No byte is dropped or replaced."""
    encoding = encoding or _encoding_of(content, origin)
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"line {line} holds the byte {error.object[error.start]:#04x}, which is not {encoding} text. "
            "Correct that line or, if the whole file is in another encoding, name that under data, with encoding."
        ) from None


def _encoding_of(content: bytes, origin: str) -> str:
    wide = b"\0" in content[:1000]  # as UTF-16 is, which can also be valid UTF-8
    if not wide and _is_mostly_utf_8(content):
        return "utf-8"
    # chardet reads only so far, and plain ASCII tells it nothing.
    sample = content if wide else b"".join(line for line in content.splitlines(True) if not line.isascii())
    guesses = chardet.detect_all(sample, ignore_threshold=True, compat_names=False, include_encodings=LIKELY_ENCODINGS)
    if not (best := guesses[0]["encoding"]):
        raise UserError(f"this is not a text table. {NOT_TEXT}")
    confidence = guesses[0]["confidence"]
    western = max((guess["confidence"] for guess in guesses if guess["encoding"] == WESTERN), default=0)
    # On little evidence, Italian passes for Russian. A narrow lead over the commonest encoding settles nothing.
    narrow = western > confidence / 2
    if sample.decode(best, "replace") == sample.decode(WESTERN, "replace") or (narrow and best in OLD_WESTERN):
        best = WESTERN
    elif narrow or confidence < LEAST_CONFIDENCE:
        raise UserError(
            f"it is not UTF-8, and could be {f'{WESTERN} or {best}' if narrow else 'in any of several encodings'}. "
            f"Save it as UTF-8, or name a data file's encoding under data, as in encoding: {WESTERN}."
        )
    if not best.startswith("utf"):
        log.warning("%s is not UTF-8, and was read as %s", origin, best)
    return best


def _is_mostly_utf_8(content: bytes) -> bool:
    """For one stray byte chardet would name another encoding, and so garble all the rest."""
    text = content.decode("utf-8", "ignore")
    stray_bytes = len(content) - len(text.encode())
    return stray_bytes <= len(text) - len(text.encode("ascii", "ignore"))
