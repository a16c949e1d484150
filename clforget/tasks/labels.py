"""When two spellings are the same name."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def fold(name: str) -> str:
    """`name` without its differences of letter case, spacing, width and Unicode form."""
    return " ".join((name if name.isascii() else narrow(unicodedata.normalize("NFC", name))).casefold().split())


def narrow(text: str) -> str:
    """With ASCII in place of the full-width forms that East Asian keyboards type."""
    return text.translate(FULL_WIDTH)


def match_labels(labels: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """The position in `known` of each label that is there, in whatever spelling.

    Labels that a data set itself tells apart by case alone, such as the letters a and A, must match exactly.
    """
    exact = {name: position for position, name in reversed(list(enumerate(known)))}
    folded = {fold(name): position for name, position in exact.items()}
    spellings = Counter(map(fold, labels))
    matches = {}
    for label in labels:
        if label in exact:
            matches[label] = exact[label]
        elif spellings[fold(label)] == 1 and fold(label) in folded:
            matches[label] = folded[fold(label)]
    return matches
