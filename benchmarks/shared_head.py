"""One head that meets new domains, new tags, or new types of entity."""

from pathlib import Path

from record import Record, spread, table
from recorded_runs import SCENARIOS, by_strategy, metric, study

#: With each one's scenario and words.
STUDIES: dict[str, tuple[str | Path, str]] = {
    "domains": (SCENARIOS / "new-domains.yaml", "New domains, by accuracy"),
    "tags": ("tags", "New tags, by micro F1"),
    "entities": ("entities", "New entities, by F1"),
}
COLUMNS = ("average", "learning", "forgetting")


def tables(record: Record) -> dict[str, str]:
    rows = []
    for name, (scenario, label) in STUDIES.items():
        for place, (strategy, runs) in enumerate(by_strategy(study(record, name, scenario)).items()):
            rows.append(["" if place else label, f"`{strategy}`", *(spread(metric(runs, own)) for own in COLUMNS)])
    header = ["Setting", "Strategy", *map(str.title, COLUMNS)]
    return {"shared-head": f"{table(header, rows, text_columns=2)}\n\n{record.provenance()}"}
