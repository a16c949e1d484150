"""What one fine-tune on a labelling task costs a chat model, and what `rehearse` gives back.

Its settings were chosen on tuning/chat.yaml and tuning/chat-dart.yaml, and it does not see Dolly's prompts.
"""

import json
from pathlib import Path
from statistics import fmean, median
from typing import Any

from record import Record, data_root, spread, table
from recorded_runs import by_strategy, score, study

LORA = "lora(rank=16, alpha=16, targets='all')"
STRATEGIES = {LORA: "LoRA", f"{LORA}+rehearse": "With `rehearse`"}
INTENTS = [
    *("activate_my_card", "age_limit", "atm_support", "cancel_transfer", "card_arrival"),
    *("change_pin", "exchange_rate", "passcode_forgotten", "request_refund", "terminate_account"),
]
TASK = {
    "name": "banking",
    "kind": "text-generation",
    "data": {"hub": "PolyAI/banking77"},
    "prompt": "Intent of: {text}",
    "where": {"label": INTENTS},
    "metrics": ["exact_match"],
    "generate": {"max_new_tokens": 8},
    "limit": {"train": 320, "test": 150},
}


def scenario() -> dict[str, Any]:
    """The probe has those of Dolly's instructions that need no passage."""
    rows, prompts = json.loads((data_root() / "files/dolly/train.json").read_bytes()), Path("runs/dolly.json").resolve()
    prompts.parent.mkdir(exist_ok=True)
    prompts.write_text(json.dumps([{"text": row["instruction"]} for row in rows if not row["input"]]), "utf-8")
    return {
        "name": "chat-banking",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "train": {"epochs": 1, "batch_size": 8},
        "tasks": [TASK],
        "probes": [{"name": "dolly", "kind": "prompts", "data": {"test": str(prompts)}, "limit": {"test": 48}}],
    }


def tables(record: Record) -> dict[str, str]:
    found = by_strategy(study(record, "banking", scenario, strategies=list(STRATEGIES)))
    plain = found[LORA]
    rows = []
    for strategy, runs in found.items():
        drift = score(runs, "dolly")
        removed = spread([1 - fmean(drift) / fmean(score(plain, "dolly"))])
        # The median leaves out the one run that writes the samples.
        times = median(run.train_seconds for run in runs) / median(run.train_seconds for run in plain)
        learnt = spread(score(runs, "banking"))
        rows.append([STRATEGIES[strategy], learnt, spread(drift, 1, 3), removed, f"{times:.1f}"])
    header = ["Strategy", "Exact match, %", "Drift, nats a token", "Drift removed, %", "Time against LoRA"]
    return {"chat": f"{table(header, rows)}\n\n{record.provenance()}"}
