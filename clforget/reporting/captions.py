"""What every table says of its numbers: what they are, and what they leave out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from clforget.reporting.formatting import HEADINGS, ScoreFormat, listed, metrics_of
from clforget.reporting.stats.comparison import Comparison, probes_of, tasks_of, unfinished, unscored
from clforget.reporting.stats.shared_head import OVERALL
from clforget.tasks.labels import match_outputs, some
from clforget.tasks.metrics.retention import OF_PROBES
from clforget.tasks.metrics.scales import one_scale
from clforget.tasks.metrics.scores import INVERSE_SCALE
from clforget.tracking.results import Results


def caption(results: Results, comparison: Comparison, *, std: bool = False) -> str:
    """How to read the table. With `std`, its ± are standard deviations."""
    standings = list(comparison.standings.values())
    metrics = metrics_of(standings)
    raw = [HEADINGS[name] for name in metrics if not ScoreFormat.of(results, name).percent]
    parts = ["scores in %"] if len(raw) < len(metrics) else []
    parts += [f"{listed(raw)} in the scores' own units, with errors negated"] if raw else []
    averaged = {n for m in metrics for n in (probes_of if m in OF_PROBES else tasks_of)(results.runs) if m != OVERALL}
    if any(results.scales[results.score_metrics[name]] == INVERSE_SCALE for name in averaged):
        parts.append("perplexity enters as its inverse")
    if OVERALL in metrics:
        rows = listed(["the tasks", *(name for name in probes_of(results.runs) if name in comparison.one_head)])
        parts.append(f"overall is the final accuracy on the test rows of {rows} together")
        parts.append("incremental is its mean after each task")
    if (seeds := len({run.seed for run in results.runs})) == 1:
        parts.append("± is a 95% interval over the test examples alone, with one seed")
    else:
        start = "and the model's starting weights" if results.seeded_model else "but not the base model's weights"
        varied = f"the order of the rows, dropout and new layers, {start}"
        spread = "the standard deviation over" if std else "a 95% interval over the test examples and"
        parts.append(f"± is {spread} {seeds} seeds, which vary {varied}")
    if not std and any(estimate.is_clipped for own in standings for estimate in own.estimates.values()):
        parts.append("an interval stops where its scale ends")
    text = "; ".join(parts)
    return f"{text[0].upper()}{text[1:]}."


def caveats(results: Results, comparison: Comparison) -> list[str]:
    """All that a reader must know before trusting the table. None quotes an example or a failure's cause."""
    failed = [f"{name} failed in {failed_share(results, name)} runs." for name in comparison.failures]
    return [
        *shortfalls(results, comparison),
        *failed,
        *_missing_means(results, comparison),
        *_unmeasured(results),
        *_rows_left_out(results),
    ]


def failed_runs(results: Results, strategy: str) -> int:
    return sum(failure["strategy"] == strategy for failure in results.failed)


def failed_share(results: Results, strategy: str) -> str:
    failed = failed_runs(results, strategy)
    return f"{failed} of {failed + sum(run.strategy == strategy for run in results.runs)}"


def shortfalls(results: Results, comparison: Comparison) -> Iterator[str]:
    """Why the evidence is partial, and how to complete it."""
    if missing := unfinished(results):
        done = f"Only {results.planned_runs - missing} of {results.planned_runs} runs finished"
        yield f"{done}, so strategies, seeds or orders are missing. The same command resumes them."
    else:
        yield from _unequal_runs(results, comparison)
    golden = [name for name in unscored(results.runs, probes=True) if name in comparison.one_head]
    names = [*unscored(results.runs), *golden]
    leaked = [name for name in names if results.data.get(name, {}).get("leaked") and not results.data[name]["test"]]
    if leaked:
        yield (
            f"There is no final score for {listed(leaked)}, where every test row is also a training row, and so no "
            "mean over all tasks. Give test rows that were not trained on."
        )
    if gone := [name for name in names if name not in leaked]:
        watching = [name for name in probes_of(results.runs) if name in comparison.one_head and name not in names]
        yield f"There is no final score for {listed(gone)}, and so no mean over all tasks" + (
            f". Only {listed(watching)} can show what was forgotten there."
            if watching
            else ": what was forgotten there is unknown. List every task in the scenario with its test rows, and run "
            "again."
        )
    if unwatched := _unwatched_labels(results):
        yield (
            f"No task or probe has {len(unwatched)} of the labels that the head came with ({some(unwatched)}), so what "
            "was forgotten there is unknown. Add rows with those labels to a probe with head: model, and run again."
        )


def classes_by_tasks(labels: Mapping[str, Sequence[str]]) -> dict[tuple[str, ...], list[str]]:
    """From each task's labels: the head's classes, by the tasks that have them."""
    owners, classes = defaultdict(list), defaultdict(list)
    for name, own in labels.items():
        for label in own:
            owners[label].append(name)
    for label, names in owners.items():
        classes[tuple(names)].append(label)
    return dict(classes)


def _unwatched_labels(results: Results) -> list[str]:
    sharing = [own for own in results.data.values() if own.get("head_came_with") and own["labels"]]
    if not any(results.data.get(name) in sharing for name in tasks_of(results.runs)):
        return []
    labels = sharing[0]["head_came_with"]
    watched = {output for own in sharing for output in match_outputs(own["labels"], labels).values()}
    return [label for output, label in enumerate(labels) if output not in watched]


def _unequal_runs(results: Results, comparison: Comparison) -> Iterator[str]:
    made = defaultdict(set)
    for run in results.runs:
        if run.strategy not in comparison.failures:
            made[run.strategy].add((run.seed, (run.order_name, *run.order)))
    orders = {order for own in made.values() for _, order in own}
    seeds = sorted({seed for own in made.values() for seed, _ in own})
    if len({name for name, *_ in orders}) < len(orders):
        yield "The runs did not learn the same tasks in the same order. Resume them all from the same point."
    elif lacking := [strategy for strategy, own in made.items() if len(own) < len(seeds) * len(orders)]:
        yield (
            f"The strategies were not given the same seeds and orders. Run {', '.join(lacking)} again, in every order "
            f"and with every seed (--seeds {','.join(map(str, seeds))})."
        )


def _missing_means(results: Results, comparison: Comparison) -> Iterator[str]:
    tasks, probes = tasks_of(results.runs), probes_of(results.runs)
    for names, group in ((tasks, "tasks"), (probes, "probes")):
        if not one_scale(comparison.scales[name] for name in names if name in comparison.scales):
            metrics = listed(list(dict.fromkeys(results.score_metrics[name] for name in names)))
            yield f"The {group}' scores ({metrics}) are on different scales, so there is no mean over them."
    if absent := unscored(results.runs, probes=True):
        yield f"There is no final score for {listed(absent)}, and so no mean over all probes."
    elif late := [name for name in probes if any(run.scores.get(name, [0])[0] is None for run in results.runs)]:
        yield f"The base model has no score on {listed(late)}, so there is no change from it to show."


def _unmeasured(results: Results) -> Iterator[str]:
    if idle := list(dict.fromkeys(run.strategy for run in results.runs if run.protected is False)):
        yield (
            f"Nothing was protected by {listed(idle)}: there was no earlier task and no reference to protect. "
            "That is as it should be if more tasks are to follow."
        )
    if all(len(run.scores) == 1 for run in results.runs):
        yield "Forgetting was not measured: a run has one task and no probe."


def _rows_left_out(results: Results) -> Iterator[str]:
    if leaked := [f"{own['leaked']:,} of {name}" for name, own in results.data.items() if own["leaked"]]:
        yield f"Test rows that are also training rows do not count: {listed(leaked)}."
    shares = {name: max(filter(None, own["cut"].values()), default=0) for name, own in results.data.items()}
    if cut := [f"{100 * share:.3g}% of {name}" for name, share in shares.items() if share]:
        yield f"Texts were cut at the token limit, up to {listed(cut)}."
