"""`nullspace` at its defaults, beside `joint` and `ewc` tuned on each sequence's validation rows.

The baselines' settings are chosen with the first seed, and then all run with every seed.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import clforget
from clforget import Example, Run, Strategy, hookimpl
from clforget.utils.process import tune_process

SEQUENCES = ["text-sequence", str(Path(__file__).with_name("pairs-sequence.yaml"))]
CANDIDATES = {
    "joint": [f"joint_at_end+train(lr={lr})" for lr in ("1e-4", "2e-4", "4e-4")],
    "ewc": ["ewc", "ewc+train(lr=4e-4)"],
    "nullspace": ["nullspace"],
}


class JointAtEnd(Strategy):
    """Ends with the weights of `joint`, which starts again at every task, in less than half its time."""

    name = "joint_at_end"

    tasks: int = 4

    @hookimpl
    def task_examples(self, run: Run) -> list[Example]:
        return [example for task in run.tasks for example in task.train] if len(run.tasks) == self.tasks else []


def runs_of(sequence: str, strategies: Sequence[str], seeds: Sequence[int], dtype: str) -> list[Any]:
    overrides = {"model.dtype": dtype, "probes": []}
    return clforget.run(sequence, strategies=strategies, seeds=seeds, overrides=overrides, plugins=[JointAtEnd]).runs


def row(runs: Sequence[Any]) -> str:
    def spread(values: list[float]) -> str:
        return f"{100 * fmean(values):z.1f}" + (f" ± {100 * stdev(values):.1f}" if len(values) > 1 else "")

    sequential = not runs[0].strategy.startswith(JointAtEnd.name)
    cells = [
        spread([run.metrics["average"] for run in runs]),
        spread([run.metrics["forgetting"] for run in runs]) if sequential else "–",
        *(f"{100 * fmean(run.scores[task][-1] for run in runs):.1f}" for task in runs[0].order),
    ]
    return f"| `{runs[0].strategy}` | {len(runs)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", nargs="*", default=SEQUENCES, help="scenarios of four tasks, with validation rows")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--dtype", default="float32", help="bfloat16 is twice as fast on a CPU that has units for it")
    arguments = parser.parse_args()
    tune_process()
    for sequence in arguments.sequences:
        rows = []
        for candidates in CANDIDATES.values():
            tried = runs_of(sequence, candidates, arguments.seeds[:1], arguments.dtype)
            print(
                *(f"{run.strategy}: {run.metrics['validation_average']:.1%} on validation" for run in tried), sep="\n"
            )
            best = max(tried, key=lambda run: run.metrics["validation_average"])
            rows.append(row(runs_of(sequence, [best.strategy], arguments.seeds, arguments.dtype)))
        print(f"\n| Strategy | Seeds | Average | Forgetting | {' | '.join(best.order)} |", *rows, "", sep="\n")


if __name__ == "__main__":
    main()
