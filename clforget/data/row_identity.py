"""When two rows are the same example."""

import hashlib
import unicodedata
from collections.abc import Sequence
from typing import Any

from clforget.tasks.labels import fold

#: Short hashes of a row. Two rows that have one in common are the same example. Checkpoints store them.
Identity = tuple[str, ...]


def of_text(parts: Sequence[str], target: Any) -> Identity:
    """The same text is the same example. So is one in another case or spacing, unless that changes the target."""
    first = target[0] if isinstance(target, tuple) and target else target
    exact = [unicodedata.normalize("NFC", part) for part in parts]
    return _short("exact", *exact), _short("folded", *map(fold, parts), str(first))


def of_image(content: str, transform: str) -> Identity:
    return (_short("image", content, transform),)


def groups(identities: Sequence[Identity]) -> list[list[int]]:
    """The positions of each example's rows, in the order in which the examples first come."""
    by_hash: dict[str, list[int]] = {}
    found: list[list[int]] = []
    for position, identity in enumerate(identities):
        group = next((by_hash[key] for key in identity if key in by_hash), [])
        if not group:
            found.append(group)
        group.append(position)
        for key in identity:
            by_hash.setdefault(key, group)
    return found


def _short(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=8).hexdigest()
