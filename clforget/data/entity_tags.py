"""The schemes in which entities are tagged."""

import re
from collections.abc import Sequence

from clforget.data.table import Table
from clforget.errors import UserError
from clforget.tasks.labels import label_key

OUTSIDE = "O"
#: IOB, IOBES, BMES and BILOU. A bare type, as in the IO scheme, goes on with an entity or begins one.
TAG = re.compile(r"(?:([BIMESLU])[-_])?(.+)", re.IGNORECASE | re.DOTALL)


def as_iob2(tags: Sequence[str]) -> list[str]:
    converted, open_type = [], None
    for tag in tags:
        prefix, name = parts_of(tag)
        goes_on = name is not None and prefix in ("I", "M", "E", "L", "") and label_key(name) == open_type
        converted.append(OUTSIDE if name is None else f"{'I' if goes_on else 'B'}-{name}")
        open_type = None if name is None or prefix in ("E", "S", "L", "U") else label_key(name)
    return converted


def parts_of(tag: str) -> tuple[str, str | None]:
    found = TAG.fullmatch(tag)
    return ("", None) if found is None or tag.upper() == OUTSIDE else ((found[1] or "").upper(), found[2])


def inside(tag: str) -> str:
    return tag if tag == OUTSIDE else f"I{tag[1:]}"


def check_tags(table: Table, sentences: Sequence[Sequence[str]], tagged: Sequence[Sequence[str]]) -> None:
    """Any text would pass for a bare type, so those must show that they are entities."""
    places: dict[str, int | str] = {}
    for place, words, tags in zip(table.places, sentences, tagged, strict=True):
        if len(words) != len(tags):
            raise UserError(f"row {place} has {len(words)} words and {len(tags)} tags.")
        places |= {tag: place for tag in tags if tag not in places}
    if len(sentences) > 1 and all(len(words) < 2 for words in sentences):
        raise UserError("each row has one word. Give a sentence in each row, or save the words as a CoNLL file.")
    bare = [tag for tag in places if parts_of(tag)[1] and not parts_of(tag)[0]]
    if number := next((tag for tag in bare if re.fullmatch(r"-?\d+", tag)), None):
        remedy = "Say what the numbers stand for, as in labels: {0: O, 1: B-PER, 2: I-PER}"
        raise UserError(f"row {places[number]} has the tag {number}. {remedy}.")
    if bare and (len(bare) == len(places) or any(parts_of(tag)[0] for tag in places)):
        raise UserError(
            f"row {places[bare[0]]} has the tag {bare[0]!r}, and an entity's tags are such as B-PER, I-PER and O. "
            "Is target the right column? In a CoNLL file, data.columns names the fields."
        )
