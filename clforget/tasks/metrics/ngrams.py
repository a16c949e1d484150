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
# A negative number; a word; a mark inside or before a number or in an operator; any symbol but prose's punctuation.
_SIGNED = (
    rf"(?<![\p{{L}}\p{{N}}])-(?=\d){_WORD}|{_WORD}|(?<=\d)[,:](?=\d)|(?<!\p{{L}})\.(?=\d)|[!:](?==)"
    r"|(?<!\p{L})-|-(?!\p{L})|[^\s\p{C}\p{M}\p{Pd}\p{Term}\p{Quotation_Mark}…¿¡]"
)


def spaced(text: str) -> str:
    """Set apart each character of a script such as Chinese, whose sentences would otherwise be one token each."""
    import regex

    return text if text.isascii() else regex.sub(_UNSPACED, r" \1 ", text)


def words(text: str) -> list[str]:
    """Runs of letters and digits of any script, in lower case. Punctuation and symbols only separate them."""
    return _found(_WORD, text)


def signed_words(text: str) -> list[str]:
    """With the signs and symbols among them. A text without words is its characters."""
    return _found(_SIGNED if words(text) else r"\S", text.replace("−", "-"))


def compared(reference: str, output: str) -> tuple[list[str], list[str]]:
    """Their words. Where those are the same, as in -1 and 1 or in + and -, their signs count too."""
    pair = words(reference), words(output)
    if pair[0] != pair[1]:
        return pair
    signed = signed_words(reference), signed_words(output)
    return pair if pair[0] and signed[0] == signed[1] else signed


def _found(pattern: str, text: str) -> list[str]:
    import regex

    return regex.findall(pattern, spaced(unicodedata.normalize("NFC", text).lower()))


def ngrams(tokens: Sequence[str], order: int) -> Counter[Ngram]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))
