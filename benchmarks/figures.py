"""Runs the measurements, and writes their tables into the docs. Stop it at any time: it goes on where it was.

A measurement is a module with a function `tables(record)`, and `draw(record, docs)` if it has a picture. Delete its
file in `results/` to measure it afresh.
"""

import argparse
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from record import Record

from clforget.utils.process import tune_process

ROOT = Path(__file__).parents[1]
MEASUREMENTS = (
    *("demo", "base_models", "split_mnist", "olora_orders", "vefa_paper", "coai_paper"),
    *("chat", "class_incremental", "separate_tasks", "shared_head", "own_trainer", "speed_ratios", "large"),
)
MARKED = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def tables_of(name: str, *, measures: bool) -> dict[str, str]:
    return import_module(name).tables(Record(name, measures=measures))


def filled(text: str, tables: Mapping[str, str]) -> str:
    """`text` with each table between its marks."""
    return MARKED.sub(lambda m: f"{m[1]}\n{tables[m[2]]}\n\n{m[3]}" if m[2] in tables else m[0], text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MEASUREMENTS, help=", ".join(MEASUREMENTS))
    tune_process()
    for name in parser.parse_args().names:
        tables = tables_of(name, measures=True)
        if draw := getattr(import_module(name), "draw", None):
            draw(Record(name), ROOT / "docs")
        for page in pages():
            if (text := filled(old := page.read_text("utf-8"), tables)) != old:
                page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
