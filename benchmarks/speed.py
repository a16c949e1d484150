"""Time clforget beside transformers' Trainer with PEFT, and beside Avalanche's Naive and EWC, in one run.

All contenders get the same model, tokens, batch size, adapter, rates and number of updates. They take turns, so a
machine that speeds up or slows down does so for all. Each table's speeds are against its first row.
"""

import gc
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import contenders
import torch
import transformers
import typer
import workloads
from contenders import DEVICE, ON_GPU, Timing, Timings

from clforget.utils.process import tune_process

Contender = Callable[[workloads.Workload, int], Timings]
#: By job and contender.
Rounds = dict[str, dict[str, list[Timing]]]

UPDATES, ROUNDS = 150 if ON_GPU else 16, 3
STEPS_A_ROUND = 8
ADAPTERS: dict[str, Contender] = {
    "Trainer with PEFT": contenders.trainer_lora,
    "Trainer, grouped by length": partial(contenders.trainer_lora, train_sampling_strategy="group_by_length"),
    **(
        {"Trainer, with its compiling": partial(contenders.trainer_lora, torch_compile=True, tf32=False)}
        if ON_GPU
        else {}
    ),
    **({"clforget, eager": partial(contenders.our_lora, cuda_graphs=False)} if ON_GPU else {}),
    "clforget": contenders.our_lora,
}
AVALANCHE: dict[str, Contender] = {
    "Avalanche's Naive": partial(contenders.avalanche_sequence, strategy="Naive"),
    "Avalanche's EWC": partial(contenders.avalanche_sequence, strategy="EWC", ewc_lambda=50),
}
#: This `ewc` computes what Avalanche's does, whose penalty has no ½.
OURS = ("naive", "ewc(strength=100, fisher='batched', samples=None)", "coai")
WHOLE_MODEL: dict[str, Contender] = {
    **(AVALANCHE if find_spec("avalanche") else {}),
    **{f"clforget {text.partition('(')[0]}": partial(contenders.our_sequence, strategy=text) for text in OURS},
}
FISHER: dict[str, Contender] = {
    "a loop over examples": partial(contenders.fisher, by_loop=True),
    "clforget": partial(contenders.fisher, by_loop=False),
}
FIVE_TASKS: dict[str, Contender] = {
    "lora+ewc, eager": partial(contenders.five_tasks, strategy="lora+ewc", cuda_graphs=False),
    "lora+ewc": partial(contenders.five_tasks, strategy="lora+ewc"),
}
#: Each with the workload that it is held on.
CONTESTS = {
    "sst2": ("SST-2", ADAPTERS),
    "news": ("AG News", ADAPTERS),
    "e2e": ("E2E", ADAPTERS),
    "strategies": ("SST-2", WHOLE_MODEL),
    "steps": ("SST-2", {}),
    "fisher": ("SST-2", FISHER),
    "five-tasks": ("SST-2", FIVE_TASKS),
}


def prepared(
    contest: str, updates: int, rounds: int, layers: int | None = None
) -> tuple[workloads.Workload, Mapping[str, Contender], int]:
    """The workload, the contenders and their number of turns. With `layers`, the model has only a real one's shape."""
    name, field = CONTESTS[contest]
    if layers:
        workload = workloads.shaped(name, updates, 32, 8 * updates, num_hidden_layers=layers)
    else:  # a batch of generation has the logits of a whole vocabulary
        workload = workloads.real(name, updates, *((8, 3 * updates) if name == "E2E" else (32, 16 * updates)))
    if contest == "steps":
        rounds *= STEPS_A_ROUND
        field = {f"clforget {text}": contenders.stepper(workload, text, rounds) for text in ("naive", "ewc", "coai")}
    return workload, field, rounds


def hold(workload: workloads.Workload, field: Mapping[str, Contender], rounds: int) -> Rounds:
    timings: Rounds = defaultdict(lambda: defaultdict(list))
    for seed in range(rounds):
        for name, contender in field.items():
            for job, timing in contender(workload, seed).items():
                timings[job][name].append(timing)
            gc.collect()
    return timings


def show(workload: workloads.Workload, timings: Rounds) -> None:
    for job, by_name in timings.items():
        print(
            f"\n{f'{workload.name}: {job}':32}{'median s':>10}{'range s':>16}{'speed':>9}{'peak MB':>9}{'outcome':>10}"
        )
        first = statistics.median(timing.seconds for timing in next(iter(by_name.values())))
        for name, own in by_name.items():
            seconds = [timing.seconds for timing in own]
            median, spread = statistics.median(seconds), f"{min(seconds):.3g}–{max(seconds):.3g}"
            peak, outcome = statistics.median(t.peak_bytes for t in own), statistics.fmean(t.outcome for t in own)
            details = "" if math.isnan(outcome) else f"{peak / 1e6:9.0f}{outcome:10.5g}"
            print(f"{name:32}{median:10.3g}{spread:>16}{first / median:8.2f}×{details}", flush=True)


def main(
    contests: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(CONTESTS)}.")] = None,
    updates: int = UPDATES,
    rounds: int = ROUNDS,
    shaped: Annotated[bool, typer.Option(help="roberta-base's shape on made-up rows, with no download.")] = ON_GPU,
    layers: Annotated[int, typer.Option(help="Of the shaped model.")] = 12,
    profile: Annotated[bool, typer.Option(help="Run ours alone, once, and print where each job's time goes.")] = False,
) -> None:
    tune_process()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place = torch.cuda.get_device_name() if ON_GPU else f"{DEVICE}, {torch.get_num_threads()} threads"
    print(f"{place}; {updates} updates, {rounds} rounds")
    for contest in contests or [name for name in CONTESTS if name != ("e2e" if shaped else "five-tasks")]:
        workload, field, turns = prepared(contest, updates, rounds, layers if shaped else None)
        if profile:
            contenders.profiling, turns = True, 1
            field = {name: contender for name, contender in field.items() if name.startswith("clforget")}
        show(workload, hold(workload, field, turns))


if __name__ == "__main__":
    typer.run(main)
