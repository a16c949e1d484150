"""Measure and mitigate what a pre-trained model forgets over a sequence of tasks.

The names in `__all__` are the public API. Each is imported on first use, so `import clforget` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from clforget.api import benchmark, run, tune
    from clforget.commands.audit.audit import audit
    from clforget.commands.catalog import catalog
    from clforget.commands.check import check
    from clforget.commands.clean import clean
    from clforget.commands.export.export import export
    from clforget.commands.repair.repair import repair
    from clforget.commands.scaffold import new_data, new_plugin, new_scenario
    from clforget.data.source import Source
    from clforget.errors import RunsFailed, UserError
    from clforget.hookspecs import hookimpl
    from clforget.integrations.adapters import adapt, merge
    from clforget.integrations.protection.plain_loop import Protection, remember
    from clforget.integrations.protection.trainer import protect
    from clforget.integrations.trainer_callback import ProbeCallback
    from clforget.kinds.base import TaskKind
    from clforget.kinds.classification import Classification
    from clforget.kinds.embedding import TextEmbedding
    from clforget.kinds.regression import Regression
    from clforget.models.hf.family import ModelFamily
    from clforget.models.layers.wrapper import LayerWrapper
    from clforget.models.output import Output
    from clforget.options import option
    from clforget.reporting.report_page import report
    from clforget.reporting.stats.comparison import compare
    from clforget.strategy import Strategy
    from clforget.tasks.metrics.retention_metric import Retention
    from clforget.tasks.metrics.scores import Metric
    from clforget.tasks.task import Batch, Example, Task
    from clforget.tracking.results import Results
    from clforget.training.replay_buffer import ReplayBuffer
    from clforget.training.run import Run
    from clforget.training.sampler import Sampler
    from clforget.training.step import Step

_HOMES = {
    "api": ["benchmark", "run", "tune"],
    "commands.check": ["check"],
    "commands.audit.audit": ["audit"],
    "commands.catalog": ["catalog"],
    "commands.clean": ["clean"],
    "commands.export.export": ["export"],
    "commands.repair.repair": ["repair"],
    "commands.scaffold": ["new_data", "new_plugin", "new_scenario"],
    "errors": ["RunsFailed", "UserError"],
    "hookspecs": ["hookimpl"],
    "integrations.adapters": ["adapt", "merge"],
    "integrations.protection.plain_loop": ["Protection", "remember"],
    "integrations.protection.trainer": ["protect"],
    "integrations.trainer_callback": ["ProbeCallback"],
    "models.layers.wrapper": ["LayerWrapper"],
    "training.replay_buffer": ["ReplayBuffer"],
    "models.hf.family": ["ModelFamily"],
    "models.output": ["Output"],
    "options": ["option"],
    "data.source": ["Source"],
    "reporting.report_page": ["report"],
    "reporting.stats.comparison": ["compare"],
    "strategy": ["Strategy"],
    "kinds.base": ["TaskKind"],
    "kinds.classification": ["Classification"],
    "kinds.embedding": ["TextEmbedding"],
    "kinds.regression": ["Regression"],
    "tasks.metrics.retention_metric": ["Retention"],
    "tasks.metrics.scores": ["Metric"],
    "tasks.task": ["Batch", "Example", "Task"],
    "tracking.results": ["Results"],
    "training.run": ["Run"],
    "training.sampler": ["Sampler"],
    "training.step": ["Step"],
}

__all__ = [
    "Batch",
    "Classification",
    "Example",
    "LayerWrapper",
    "Metric",
    "ModelFamily",
    "Output",
    "ProbeCallback",
    "Protection",
    "Regression",
    "ReplayBuffer",
    "Results",
    "Retention",
    "Run",
    "RunsFailed",
    "Sampler",
    "Source",
    "Step",
    "Strategy",
    "Task",
    "TaskKind",
    "TextEmbedding",
    "UserError",
    "adapt",
    "audit",
    "benchmark",
    "catalog",
    "check",
    "clean",
    "compare",
    "export",
    "hookimpl",
    "merge",
    "new_data",
    "new_plugin",
    "new_scenario",
    "option",
    "protect",
    "remember",
    "repair",
    "report",
    "run",
    "tune",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"clforget.{module}"), name)
    raise AttributeError(f"module 'clforget' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
