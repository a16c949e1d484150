"""How generated text is cut into tokens and n-grams before it is scored."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

Ngram = tuple[str, ...]

# Scripts that put no spaces between words, then CJK punctuation and full-width forms.
_UNSPACED = (
    r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\u3001-\u303f\u30fb\u30fc\uff01-\uffef]\p{M}*)"
)
# Python's own `\w` leaves out combining marks, and so cuts Hindi or Arabic words at their vowels.
_WORD = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*"


def spaced(text: str) -> str:
    """Set apart each character of a script such as Chinese, whose sentences would otherwise be one token each."""
    import regex

    return text if text.isascii() else regex.sub(_UNSPACED, r" \1 ", text)


def words(text: str) -> list[str]:
    """Runs of letters and digits of any script, in lower case. Punctuation and symbols only separate them."""
    import regex

    return regex.findall(_WORD, spaced(unicodedata.normalize("NFC", text).lower()))


def ngrams(tokens: Sequence[str], order: int) -> Counter[Ngram]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))
