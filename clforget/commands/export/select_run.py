"""Finding one run's checkpoint in a command's folder, and bringing its model back."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from clforget.errors import UserError, unknown
from clforget.models.base import Pretrained
from clforget.plugin_system.registry import Plugin, Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.runner.restoring import check_origins, restore_model, starting_model
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.results import Results, RunResult
from clforget.training.learner import Learner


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


@contextmanager
def finding_base(source: dict[str, Any]) -> Iterator[None]:
    """A block that reads the base model. A failure names the flag that helps."""
    if is_local(source) and not Path(source["id"]).is_dir():
        raise UserError(f"the base model is not in {source['id']}. If it has moved, say where to with --model.")
    try:
        yield
    except UserError as error:
        raise UserError(f"{error}\nIf the base model is elsewhere, name it with --model.") from error.__cause__


def is_local(source: dict[str, Any]) -> bool:
    # Either system's, since a results folder travels.
    return source["id"].startswith("/") or PureWindowsPath(source["id"]).is_absolute() or Path(source["id"]).is_dir()


def shared_source(source: dict[str, Any], fingerprint: str) -> dict[str, Any]:
    """The base model as an export names it. Of a folder it gives the name alone, in a form that is no hub id."""
    named = {"id": f"./{PureWindowsPath(source['id']).name}" if is_local(source) else source["id"]}
    kept: dict[str, Any] = {
        key: source[key]
        for key in ("revision", "dtype", "modality", "image_size", "quantize", "pooling")
        if key in source
    }
    return {**named, **kept, "local": is_local(source), "fingerprint": fingerprint}


def load_learner(base: Pretrained, checkpoint: Checkpoint, plugins: Iterable[Plugin], files: Iterable[str]) -> Learner:
    """With only those parts of the strategy that shape the model. A loss term's plugin need not be at hand.

    `files` are the run's plugins. They are named and never loaded, so that a results folder runs no code.
    """
    chain = [link.about() for link in checkpoint.chain()]
    shaping = [name for name in chain[-1]["options"] if any(name in link["shaping"] for link in chain)]
    known = Registry(plugins)
    kinds = {link["task"]["kind"] for link in chain}
    for what, needed, table in (("strategy", shaping, known.strategies), ("kind", kinds, known.kinds)):
        if lacking := set(needed) - table.keys():
            flags = " ".join(f"--plugin {shlex.quote(file)}" for file in files)
            remedy = (
                f"If you trust the run's plugins, give {flags}" if flags else "Install it, or give it with --plugin."
            )
            raise UserError(f"unknown {what} {min(lacking)!r}, which came from a plugin. {remedy}")
    check_origins(chain[-1], known, shaping)
    spec = StrategySpec("", [(known.strategies[name], {}) for name in shaping], {})
    strategies = spec.with_defaults(chain[-1]["options"]).instantiate()
    return restore_model(starting_model(base, checkpoint, known), strategies, checkpoint, known)
