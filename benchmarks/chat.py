"""What one fine-tune costs a chat model, and what each remedy gives back, on a labelling task and on E2E.

The strategies' settings were chosen on tuning/chat.yaml and tuning/chat-dart.yaml. No method sees Dolly's prompts.
"""

import argparse
import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from base_models import harness_probe

import clforget
from clforget.evaluation.scoring import score
from clforget.integrations.external_models.evaluator import Evaluation, audited_scenario
from clforget.utils.device import pick_device
from clforget.utils.process import tune_process

LORA = "lora(rank=16, alpha=16, targets='all')"
#: These run with every seed: the plain fine-tune, ours, and the rival that did best on the tuning task.
SEEDED = {"LoRA": LORA, "rehearse": f"{LORA}+rehearse", "KL anchor": f"{LORA}+asft(weighted=False, strength=0.3)"}
ONCE = {
    "LoRA, lower rate": "lora(rank=16, alpha=16, targets='all', lr=5e-4)",
    "vefa": "vefa",
    "asft": f"{LORA}+asft",
    "eaft": f"{LORA}+eaft",
    "osf": "osf(frozen_share=0.9, lr=1e-3)",
    "replay of WikiText": f"{LORA}+replay(protect='wikitext', per_batch=4)",
}
INTENTS = [
    *("activate_my_card", "age_limit", "atm_support", "cancel_transfer", "card_arrival"),
    *("change_pin", "exchange_rate", "passcode_forgotten", "request_refund", "terminate_account"),
]
TASKS: dict[str, dict[str, Any]] = {
    "banking": {
        "data": {"hub": "PolyAI/banking77"},
        "prompt": "Intent of: {text}",
        "where": {"label": INTENTS},
        "metrics": ["exact_match"],
        "generate": {"max_new_tokens": 8},
        "limit": {"train": 320, "validation": 50, "test": 150},
    },
    "e2e": {
        "data": {"hub": "tuetschek/e2e_nlg"},
        "prompt": "Describe this restaurant: {meaning_representation}",
        "target": "human_reference",
        "merge_references": True,
        "metrics": ["bleu"],
        "generate": {"max_new_tokens": 40},
        "limit": {"train": 130, "validation": 32, "test": 64},
    },
}


def probes(files: Path, folder: Path) -> list[dict[str, Any]]:
    """Dolly's instructions that need no passage, and lm-eval's LAMBADA on a local copy."""
    folder.mkdir(parents=True, exist_ok=True)
    asked = [
        {"text": row["instruction"]}
        for row in json.loads((files / "dolly/train.json").read_bytes())
        if not row["input"]
    ]
    (folder / "dolly.json").write_text(json.dumps(asked), encoding="utf-8")
    return [
        {"name": "dolly", "kind": "prompts", "data": {"test": str(folder / "dolly.json")}, "limit": {"test": 48}},
        harness_probe("lambada_openai", files.resolve(), folder) | {"name": "lambada", "limit": {"test": 128}},
    ]


def figures(scores: dict[str, dict[str, Any]]) -> list[float]:
    task, *_ = scores.values()
    lambada = scores["lambada"]
    return [
        100 * next(iter(task.values())),
        scores["dolly"]["kl"],
        100 * lambada["lm_eval.acc"],
        lambada["lm_eval.perplexity"],
    ]


def figures_at(run: Any, position: int) -> list[float]:
    return figures(
        {name: {m: series[position] for m, series in own.items()} for name, own in run.scores_by_metric.items()}
    )


def repaired(scenario: dict[str, Any], out: Path, seed: int) -> tuple[str, list[float] | None]:
    """The plain fine-tune, repaired under the default probe and gate, and then scored as the others are."""
    tuned, to = clforget.export(out, strategy=LORA, seed=seed, to=out / "plain", overwrite=True), out / "repaired"
    started, unprobed = time.perf_counter(), {key: value for key, value in scenario.items() if key != "probes"}
    found = clforget.repair(unprobed, tuned=tuned, to=to, out=out / "repair", overwrite=True)
    seconds = time.perf_counter() - started
    if found.chosen is None:
        return "repair: none passes", None
    model = Evaluation(audited_scenario(scenario, None, None, ()), None).tuned_evaluator(str(to), pick_device("auto"))
    scores = {task.name: score(task, task.test, model.answers(task, shown=False)) for task in model.scored}
    return f"repair: {found.chosen}", [*figures(scores), seconds]


def row(name: str, runs: Sequence[list[float]], plain: Sequence[list[float]]) -> str:
    def cell(column: int, digits: int) -> str:
        values = [run[column] for run in runs]
        return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")

    gone = 1 - fmean(run[1] for run in runs) / fmean(run[1] for run in plain)
    seconds = median(run[4] for run in runs)  # so that the one run that writes the samples does not count
    times = seconds / median(run[4] for run in plain)
    cells = [name, cell(0, 1), cell(1, 3), f"{gone:z.1%}", cell(2, 1), cell(3, 1), f"{seconds:.0f}", f"{times:.2f}"]
    return f"| {' | '.join(cells)} |"


def compare(name: str, arguments: argparse.Namespace) -> None:
    out = Path("runs", f"chat-{name}").resolve()
    wikitext = {"kind": "language-modeling", "data": {"hub": "Salesforce/wikitext", "config": "wikitext-2-v1"}}
    scenario = {
        "name": out.name,
        "model": {"id": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": arguments.dtype},
        "train": {"epochs": 1, "batch_size": 8},
        "tasks": [{"name": name, "kind": "text-generation", **TASKS[name]}],
        "probes": probes(arguments.files, out / "probes"),
        "references": [{"name": "wikitext", **wikitext, "limit": {"train": 200}, "train": {"max_length": 48}}],
    }
    found = defaultdict(list)
    for strategies, seeds in ((SEEDED, arguments.seeds), (ONCE, arguments.seeds[:1])):
        names = {text: label for label, text in strategies.items()}
        for run in clforget.run(scenario, strategies=list(names), seeds=seeds, out=out, workers=arguments.workers).runs:
            found[names[run.strategy]].append([*figures_at(run, -1), run.train_seconds])
    metric = TASKS[name]["metrics"][0]
    print(f"\n| {name} | {metric}, % | Damage | Gone | LAMBADA, % | Its perplexity | Seconds | Against LoRA |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    print("| Base model | {:.1f} | {:.3f} | | {:.1f} | {:.1f} | | |".format(*figures_at(run, 0)))
    for label, runs in found.items():
        print(row(label, runs, found["LoRA"]), flush=True)
    label, scores = repaired(scenario, out, arguments.seeds[0])
    print(row(label, [scores], found["LoRA"]) if scores else f"| {label} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--dtype", default="bfloat16", help="float32 is faster on a CPU without bf16")
    files = Path(os.environ.get("CLFORGET_DATA_ROOT", "."), "files")
    parser.add_argument("--files", type=Path, default=files, help="has dolly/train.json and lambada_openai/test.jsonl")
    arguments = parser.parse_args()
    tune_process()
    for name in arguments.tasks:
        compare(name, arguments)


if __name__ == "__main__":
    main()
