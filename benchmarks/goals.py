"""The tables behind the goals of `coai` and `vefa`, from the scenarios in `goals/`, on which no default was chosen."""

import argparse
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

import clforget
from clforget.tracking.results import Results, RunResult
from clforget.utils.process import tune_process

SCENARIOS = {file.stem: file for file in sorted(Path(__file__).with_name("goals").glob("*.yaml"))}


def curve(run: RunResult, name: str, metric: str) -> list[float]:
    """The scores after 0, 1, … tasks, with higher meaning better: in %, or a perplexity as −nats a token."""
    values = [math.nan if value is None else value for value in run.scores_by_metric[name][metric]]
    return [-math.log(value) if metric == "perplexity" else 100 * value for value in values]


def measures(run: RunResult, tasks: Mapping[str, str], probes: Mapping[str, str]) -> dict[str, float]:
    """`tasks` and `probes` give each one's metric."""
    scores = [curve(run, name, metric) for name, metric in tasks.items()]
    probed = [curve(run, name, metric) for name, metric in probes.items()]
    found = {"First task": scores[0][1]}
    if probed:
        found["Probe after it"] = fmean(probe[1] - probe[0] for probe in probed)
    if len(scores) > 1:
        found["Average"] = fmean(task[-1] for task in scores)
        found["Forgetting"] = fmean(max(task[place:-1]) - task[-1] for place, task in enumerate(scores[:-1], 1))
        found["Probe at the end"] = fmean(probe[-1] - probe[0] for probe in probed)
    return found


def spread(values: Sequence[float]) -> str:
    digits = 2 if max(map(abs, values)) < 10 else 1
    return f"{fmean(values):z.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def tables(results: Results) -> Iterable[str]:
    """One for each metric of the tasks."""
    probes = {name: results.score_metrics[name] for name in results.probes}
    for metric in results.runs[0].scores_by_metric[results.tasks[0]]:
        rows = {}
        for strategy in dict.fromkeys(run.strategy for run in results.runs):
            seeds = [measures(run, dict.fromkeys(results.tasks, metric), probes) for run in results.select(strategy)]
            rows[f"`{strategy}`"] = [spread([seed[column] for seed in seeds]) for column in seeds[0]]
        lines = [["Strategy", *seeds[0]], ["---", *["--:"] * len(seeds[0])], *([key, *rows[key]] for key in rows)]
        yield "\n".join([f"\n{results.scenario}, by {metric}\n", *(f"| {' | '.join(line)} |" for line in lines)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(SCENARIOS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if strange := set(arguments.names) - SCENARIOS.keys():
        parser.error(f"there is no scenario {min(strange)}.")
    tune_process()
    for name in arguments.names or SCENARIOS:
        results = clforget.run(SCENARIOS[name], seeds=arguments.seeds, workers=arguments.workers, quiet=True)
        print(*tables(results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
