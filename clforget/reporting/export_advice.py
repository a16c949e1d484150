"""What the report says about using its choice: whether it can be exported, and whether it keeps examples."""

import shlex
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from clforget.reporting.recommendation import Decision
from clforget.reporting.seeds import VALIDATION, run_to_ship
from clforget.reporting.stats.comparison import Standing
from clforget.tracking.atomic_io import safe_name
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.results import FILE, Results, RunResult


@dataclass(frozen=True)
class ExportAdvice:
    remarks: list[str]
    #: It exports the winner or, failing that, the best that can be exported.
    command: str | None
    #: The run that it exports.
    run: RunResult | None = None


def shipping_of(results: Results, decision: Decision) -> ExportAdvice:
    if not decision.candidates:
        return ExportAdvice([], None)
    best, *others = decision.candidates
    remarks = [f"{best.strategy} {_keeping(best)}."]
    if obstacle := _obstacle(results, best):
        remarks.append(f"It cannot be exported: {obstacle}.")
        if not (second := next((other for other in others if not _obstacle(results, other)), None)):
            return ExportAdvice(remarks, None)
        remarks.append(f"The best that can be exported is {second.strategy}, which {_keeping(second)}.")
        best = second
    run = run_to_ship(results, best)
    return ExportAdvice([*remarks, _which_run(best, run)], _command(results, best, run), run)


def _which_run(standing: Standing, run: RunResult) -> str:
    if len(standing.runs) == 1:
        return "It can be exported:"
    if run.metrics.get(VALIDATION) is None:
        return f"No validation rows tell its runs apart, so this exports the first, with seed {run.seed}:"
    return f"Of its runs, seed {run.seed} did best on validation rows, and this exports it:"


def _keeping(standing: Standing) -> str:
    if standing.keeps_examples:
        return "keeps training examples, so treat its checkpoints as you do the data"
    return "keeps no training examples"


def _obstacle(results: Results, standing: Standing) -> str | None:
    run = run_to_ship(results, standing)
    if not results.source:
        return run.export_obstacle or "it trained an nn.Module, and only a transformers model can be exported"
    if not all(Checkpoint(results.folder, key).exists() for key in run.checkpoints):
        return run.export_obstacle or "its checkpoints are gone. The same run command trains them again"
    if Checkpoint(results.folder, run.checkpoints[-1]).is_cleaned:
        return run.export_obstacle or "clforget clean has deleted its weights"
    return run.export_obstacle


def _command(results: Results, standing: Standing, run: RunResult) -> str:
    order = run.order_name if len({own.order_name for own in standing.runs}) > 1 else None
    name = f"{safe_name(results.scenario, 40).lstrip('-')}-model"
    target = next(free for n in count(1) if not Path(free := name + f"-{n}" * (n > 1)).exists())
    place = results.folder if results.file == FILE else results.folder / results.file
    shaping = Checkpoint(results.folder, run.checkpoints[-1]).about()["shaping"]
    if any(run.origins.get(part) == "Python" for part in shaping):  # there is no file for --plugin to name
        chosen = f"strategy={run.strategy!r}, seed={run.seed}" + f", order={order!r}" * bool(order)
        return f"clforget.export({str(place)!r}, {chosen}, to={target!r}, plugins=plugins)"
    words = ["clforget", "export", str(place), "-s", run.strategy, "--seed", str(run.seed)]
    words += ["--order", order] if order else []
    words += [*([] if results.shares_head(run.order[-1]) else ["--task", run.order[-1]]), "--to", target]
    words += [word for plugin in run.export_plugins for word in ("--plugin", plugin)]
    return shlex.join(words + ["--trust-remote-code"] * bool((results.source or {}).get("remote_code")))
