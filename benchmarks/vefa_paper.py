"""The VeFA paper's experiments in their small forms, and VeFA's defaults beside a tuned LoRA."""

from collections.abc import Callable, Sequence
from statistics import fmean

from record import SEEDS, Record, spread, table
from recorded_runs import SCENARIOS, by_strategy, change, diagnostic, score, study

from clforget.tracking.results import RunResult

Figure = Callable[[Sequence[RunResult]], str]


def of(task: str) -> Figure:
    return lambda runs: spread(score(runs, task))


#: Each scenario's keys to override, and its figures.
EXPERIMENTS: dict[str, tuple[dict[str, object], dict[str, Figure]]] = {
    "vefa-usps-small": (
        {"diagnostics": []},
        {"USPS, trained digits": of("usps-seen"), "USPS, other digits": of("usps-unseen"), "MNIST": of("mnist")},
    ),
    "vefa-glue-small": ({"diagnostics": [], "model.dtype": "bfloat16"}, {"SST-2": of("sst2")}),
    "vefa-e2e-small": (
        {"model.dtype": "bfloat16"},
        {
            "E2E, BLEU": of("e2e"),
            "DART, BLEU": of("dart"),
            "WebNLG, BLEU": of("webnlg"),
            "WikiText's change, nats": lambda runs: spread(change(runs, "wikitext"), 1, 2),
            "Intruder dimensions": lambda runs: spread(diagnostic(runs, "intruders"), 1),
        },
    ),
    "vefa-clip-small": (
        {"model.dtype": "bfloat16"},
        {
            "CIFAR-10": of("cifar10"),
            "Caltech-101": of("caltech101"),
            "MNIST": of("mnist"),
            "Weights trained": lambda runs: f"{runs[0].trainable_parameters:,}",
        },
    ),
}
AT_DEFAULTS = {"vefa-text": "MiniLM, PHEME", "vefa-images": "DINOv2, USPS", "vefa-generation": "distilgpt2, AG News"}


def runs_of(record: Record, name: str) -> list[RunResult]:
    overrides = EXPERIMENTS[name][0]
    if name != "vefa-usps-small":
        return study(record, name, name, overrides=overrides).runs
    # Seeds would share one pretraining, so each gets its own, at a slightly different learning rate.
    own = {seed: overrides | {"pretraining.0.train.lr": 1e-3 * (1 + seed / 100)} for seed in SEEDS}
    strategies = ["lora", "vefa(targets=None)"]
    studies = [study(record, f"{name} {s}", name, [s], strategies=strategies, overrides=own[s]) for s in SEEDS]
    return [run for results in studies for run in results.runs]


def experiment_rows(record: Record, name: str) -> list[list[str]]:
    runs, figures = runs_of(record, name), EXPERIMENTS[name][1]
    found = {method: [run for run in runs if run.strategy.startswith(method)] for method in ("lora", "vefa")}
    rows = [["", label, figure(found["lora"]), figure(found["vefa"])] for label, figure in figures.items()]
    rows[0][0] = f"`{name}`"
    return rows


def default_rows(record: Record, name: str) -> list[list[str]]:
    results, rows = study(record, name, SCENARIOS / f"{name}.yaml"), []
    for strategy, runs in by_strategy(results).items():
        probed = list(map(fmean, zip(*(change(runs, probe) for probe in results.probes), strict=True)))
        moved = f"{spread(probed, 1, 2)} nats" if results.probes == ["wikitext"] else spread(probed)
        rows.append(["", f"`{strategy}`", spread(score(runs, results.tasks[0])), moved])
    rows[0][0] = AT_DEFAULTS[name]
    return rows


def tables(record: Record) -> dict[str, str]:
    experiments = [row for name in EXPERIMENTS for row in experiment_rows(record, name)]
    defaults = [row for name in AT_DEFAULTS for row in default_rows(record, name)]
    at_defaults = table(["Model and task", "Strategy", "Score", "Probe's change"], defaults, text_columns=2)
    return {
        "vefa-experiments": table(["Scenario", "Figure", "LoRA", "VeFA"], experiments, text_columns=2),
        "vefa-defaults": f"{at_defaults}\n\n{record.provenance()}",
    }
