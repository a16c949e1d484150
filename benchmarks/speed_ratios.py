"""The contests of `speed.py` as ratios. Each is taken within a round, since a machine's speed drifts between them."""

from functools import partial

import speed
from record import Record, spread, table

TRAINER, GROUPED = "Trainer with PEFT", "Trainer, grouped by length"
#: The job in words, its contest and its name there, the slower contender, ours, and the aim.
FASTER = [
    ("LoRA on SST-2", "sst2", "training", TRAINER, "clforget", "3"),
    ("", "sst2", "training", GROUPED, "clforget", ""),
    ("LoRA on AG News", "news", "training", TRAINER, "clforget", "2"),
    ("", "news", "training", GROUPED, "clforget", ""),
    ("LoRA on E2E", "e2e", "training", TRAINER, "clforget", "2"),
    ("", "e2e", "training", GROUPED, "clforget", ""),
    ("Scoring SST-2", "sst2", "scoring", TRAINER, "clforget", "2"),
    ("Scoring AG News", "news", "scoring", TRAINER, "clforget", "2"),
    ("Scoring E2E", "e2e", "scoring", TRAINER, "clforget", "2"),
    ("`naive`, all weights", "strategies", "two tasks", "Avalanche's Naive", "clforget naive", ""),
    ("`ewc`, all weights", "strategies", "two tasks", "Avalanche's EWC", "clforget ewc", ""),
    ("The Fisher of 200 examples", "fisher", "Fisher", "a loop over examples", "clforget", "3"),
]


def measure(contest: str) -> dict[str, dict[str, list[float]]]:
    timings = speed.hold(*speed.prepared(contest, speed.UPDATES, speed.ROUNDS))
    return {job: {name: [t.seconds for t in own] for name, own in field.items()} for job, field in timings.items()}


def tables(record: Record) -> dict[str, str]:
    def ratio(contest: str, job: str, slower: str, faster: str) -> str:
        seconds = record(contest, partial(measure, contest))[job]
        return spread((a / b for a, b in zip(seconds[slower], seconds[faster], strict=True)), 1, 2)

    rows = [[label, rival, aim, ratio(contest, job, rival, ours)] for label, contest, job, rival, ours, aim in FASTER]
    ewc, coai = (ratio("steps", "a step", f"clforget {name}", "clforget naive") for name in ("ewc", "coai"))
    steps = f"A step of `ewc` costs {ewc} plain steps, against an aim of 1.1, and one of `coai` costs {coai}."
    faster = table(["Job", "Against", "Aim", "Times as fast"], rows, text_columns=2)
    return {"speed": f"{faster}\n\n{steps} {record.provenance()}"}
