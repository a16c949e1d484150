"""Finding one run's checkpoint in a command's folder, and bringing its model back."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from clforget.errors import UserError, unknown
from clforget.hashing import digest
from clforget.recipe import Recipe
from clforget.registry import Plugin, Registry
from clforget.runner.loading import load_source
from clforget.runner.reviving import revive, starting_model
from clforget.tracking.checkpoints import Checkpoint
from clforget.tracking.results import Results, RunResult
from clforget.training.learner import Learner

log = logging.getLogger(__name__)


def select_run(
    results: Results, strategy: str | None, task: str | None, seed: int | None, order: str | None
) -> RunResult:
    """By default the first seed, in the first order that has the task."""
    strategies = list(dict.fromkeys(run.strategy for run in results.runs))
    if strategy is None and len(strategies) > 1:
        raise UserError(f"choose a strategy with -s: {', '.join(strategies)}.")
    runs = results.select(strategy or strategies[0])
    for what, wanted, of in (
        ("seed", seed, lambda run: [run.seed]),
        ("order", order, lambda run: [run.order_name]),
        ("task", task, lambda run: run.order),
    ):
        if wanted is not None:
            if not any(wanted in of(run) for run in runs):
                raise unknown(what, wanted, dict.fromkeys(str(own) for run in runs for own in of(run)))
            runs = [run for run in runs if wanted in of(run)]
    return runs[0]


def load_learner(
    results: Results, checkpoint: Checkpoint, source: dict[str, Any], plugins: Iterable[Plugin]
) -> Learner:
    """With only those parts of the strategy that shape the model. A loss term's plugin need not be at hand."""
    chain = [link.about() for link in checkpoint.chain()]
    shaping = [name for name in chain[-1]["options"] if any(name in link["shaping"] for link in chain)]
    known = Registry(plugins := list(plugins))
    if set(shaping) - known.strategies.keys() or {link["task"]["kind"] for link in chain} - known.kinds.keys():
        known = Registry([*plugins, *_unchanged_files(results)])
    recipe = Recipe("", [(known.strategies[name], {}) for name in shaping], {})
    strategies = recipe.with_defaults(chain[-1]["options"]).instantiate()
    return revive(starting_model(load_source(source), checkpoint, known), strategies, checkpoint, known)


def _unchanged_files(results: Results) -> list[str]:
    files = []
    for file, content in results.plugin_files.items():
        if Path(file).is_absolute() and Path(file).is_file() and digest(Path(file).read_bytes()) == content:
            log.warning("loading the plugin %s, as the run did", file)
            files.append(file)
        else:
            log.warning("the run's plugin %s is gone or has changed. Name the one to use with --plugin", file)
    return files
