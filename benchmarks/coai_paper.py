"""The CoAi paper's claims on small models: three sequences, a GLUE task, and T5's answers to SQuAD."""

from collections.abc import Callable

from record import Record, spread, table
from recorded_runs import SCENARIOS, by_strategy, change, diagnostic, metric, score, study

SEQUENCES = {
    "coai-text": "MiniLM: Yahoo, PHEME, Yelp",
    "coai-images": "DINOv2: shapes, CIFAR-10, digits",
    "coai-generation": "distilgpt2, by ROUGE-L: topics, sentiment, paraphrases",
}


def sequence_rows(record: Record, name: str) -> list[list[str]]:
    results, rows = study(record, name, SCENARIOS / f"{name}.yaml"), []
    (probe,) = results.probes
    for strategy, runs in by_strategy(results).items():
        moved = change(runs, probe, after=1)
        first = spread(score(runs, results.tasks[0], after=1))
        probed = f"{spread(moved, 1, 2)} nats" if results.score_metrics[probe] == "perplexity" else spread(moved)
        rows.append(["", f"`{strategy}`", first, probed, *(spread(metric(runs, m)) for m in ("average", "forgetting"))])
    rows[0][0] = SEQUENCES[name]
    return rows


def tables(record: Record) -> dict[str, str]:
    sequences = [row for name in SEQUENCES for row in sequence_rows(record, name)]
    glue = by_strategy(study(record, "sst2", SCENARIOS / "coai-sst2.yaml"))
    answers = by_strategy(study(record, "answers", "coai-answers-small", strategies=["naive", "coai"]))
    figures: dict[str, Callable[[str], list[float]]] = {
        "MiniLM's accuracy on SST-2, from 5,000 rows": lambda s: score(glue[s], "sst2"),
        "T5's ROUGE-L on XSum, in `coai-answers-small`": lambda s: score(answers[s], "xsum"),
        "Its agreement with the base model there": lambda s: diagnostic(answers[s], "agreement/xsum"),
        "Its exact match on SQuAD afterwards": lambda s: score(answers[s], "squad"),
    }
    rows = [[label, spread(figure("naive")), spread(figure("coai"))] for label, figure in figures.items()]
    header = ["Sequence", "Strategy", "First task", "Probe's change after it", "Average", "Forgetting"]
    return {
        "coai-sequences": table(header, sequences, text_columns=2),
        "coai-single": f"{table(['One fine-tune', '`naive`', '`coai`'], rows)}\n\n{record.provenance()}",
    }
