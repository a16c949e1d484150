"""Small sets of texts that need no download. A language model wrote them for this project."""

import itertools
from functools import cache
from importlib.resources import files

import numpy as np

from clforget.data.table import Table

QUEUES = {
    "billing": (
        "I was charged twice for {}",
        "why is the invoice for {} so high",
        "the price of {} on my bill is wrong",
    ),
    "cancel": ("I no longer want {}", "how do I call off my order of {}", "stop {} before it is sent"),
    "damage": ("{} arrived in pieces", "there is a crack in {}", "what do I do if {} came dented"),
    "delivery": ("where is {}", "{} has still not come", "when will {} get here"),
    "refund": ("I want my money back for {}", "can I be repaid for {}", "how long until I am refunded for {}"),
    "stock": ("is {} available again", "do you still sell {}", "when will you have more of {}"),
}
GOODS = ("lamp", "kettle", "desk", "blue chair", "mirror", "toaster", "bookshelf", "fan", "printer", "large vase")
GREETINGS = ("{}", "Hello, {}", "{}, please", "Quick question: {}")


@cache
def questions() -> dict[str, Table]:
    """96 everyday requests to an assistant, half for validation and half for testing."""
    texts = (files("clforget") / "templates/questions.txt").read_text(encoding="utf-8").splitlines()
    halves = {"test": range(0, len(texts), 2), "validation": range(1, len(texts), 2)}
    return {split: Table("questions", {"text": [texts[n] for n in own]}, own) for split, own in halves.items()}


@cache
def tickets() -> Table:
    """720 messages to a shop, each with the one of six queues that it belongs in."""
    rows = [
        (greeting.format(wording.format(f"the {good}")), queue)
        for queue, wordings in QUEUES.items()
        for wording, good, greeting in itertools.product(wordings, GOODS, GREETINGS)
    ]
    texts, queues = zip(*(rows[n] for n in np.random.RandomState(0).permutation(len(rows))), strict=True)
    return Table("tickets", {"text": [text[0].upper() + text[1:] for text in texts], "label": queues}, range(len(rows)))


def tickets_by_month() -> dict[str, list[tuple[str, str]]]:
    """Each month brings two new queues. `golden` has other messages, of all six."""
    months = {"january": ("billing", "delivery"), "february": ("damage", "refund"), "march": ("cancel", "stock")}
    rows = list(zip(tickets().columns["text"], tickets().columns["label"], strict=True))
    golden, others = rows[:120], rows[120:]
    return {month: [row for row in others if row[1] in own] for month, own in months.items()} | {"golden": golden}
