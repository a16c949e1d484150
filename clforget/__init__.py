"""Measure and mitigate what a pre-trained model forgets over a sequence of tasks.

The names in `__all__` are the public API. Each is imported on first use, so `import clforget` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from clforget.adapting import adapt, merge
    from clforget.api import benchmark, check, run, tune
    from clforget.auditing.callback import ProbeCallback
    from clforget.auditing.gate import audit
    from clforget.errors import RunsFailed, UserError
    from clforget.evidence.comparison import compare
    from clforget.exporting.folder import export
    from clforget.hookspecs import hookimpl
    from clforget.listing import catalog
    from clforget.models.output import Output
    from clforget.options import option
    from clforget.reporting.report_page import report
    from clforget.scaffold import new_plugin, new_scenario
    from clforget.source import Source
    from clforget.strategy import Strategy
    from clforget.tasks.classification import Classification
    from clforget.tasks.kind import TaskKind
    from clforget.tasks.metrics import Metric
    from clforget.tasks.regression import Regression
    from clforget.tasks.task import Batch, Example, Task
    from clforget.tracking.results import Results
    from clforget.training.run import Run
    from clforget.training.step import Step

_HOMES = {
    "adapting": ["adapt", "merge"],
    "api": ["benchmark", "check", "run", "tune"],
    "auditing.callback": ["ProbeCallback"],
    "auditing.gate": ["audit"],
    "errors": ["RunsFailed", "UserError"],
    "evidence.comparison": ["compare"],
    "exporting.folder": ["export"],
    "hookspecs": ["hookimpl"],
    "listing": ["catalog"],
    "models.output": ["Output"],
    "options": ["option"],
    "reporting.report_page": ["report"],
    "scaffold": ["new_plugin", "new_scenario"],
    "source": ["Source"],
    "strategy": ["Strategy"],
    "tasks.classification": ["Classification"],
    "tasks.kind": ["TaskKind"],
    "tasks.metrics": ["Metric"],
    "tasks.regression": ["Regression"],
    "tasks.task": ["Batch", "Example", "Task"],
    "tracking.results": ["Results"],
    "training.run": ["Run"],
    "training.step": ["Step"],
}

__all__ = [
    "Batch",
    "Classification",
    "Example",
    "Metric",
    "Output",
    "ProbeCallback",
    "Regression",
    "Results",
    "Run",
    "RunsFailed",
    "Source",
    "Step",
    "Strategy",
    "Task",
    "TaskKind",
    "UserError",
    "adapt",
    "audit",
    "benchmark",
    "catalog",
    "check",
    "compare",
    "export",
    "hookimpl",
    "merge",
    "new_plugin",
    "new_scenario",
    "option",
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
