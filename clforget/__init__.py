"""Measure and mitigate what a pre-trained model forgets over a sequence of tasks.

The names in `__all__` are the public API. Each is imported on first use, so `import clforget` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from clforget.api import benchmark, catalog, check, new_scenario, run
    from clforget.errors import UserError
    from clforget.hookspecs import hookimpl
    from clforget.models.output import Output
    from clforget.options import option
    from clforget.strategy import Strategy
    from clforget.tasks.task import Batch, Example, Task
    from clforget.tracking.results import Results
    from clforget.training.run import Run
    from clforget.training.step import Step

_HOMES = {
    "api": ["benchmark", "catalog", "check", "new_scenario", "run"],
    "errors": ["UserError"],
    "hookspecs": ["hookimpl"],
    "models.output": ["Output"],
    "options": ["option"],
    "strategy": ["Strategy"],
    "tasks.task": ["Batch", "Example", "Task"],
    "tracking.results": ["Results"],
    "training.run": ["Run"],
    "training.step": ["Step"],
}

__all__ = [
    "Batch",
    "Example",
    "Output",
    "Results",
    "Run",
    "Step",
    "Strategy",
    "Task",
    "UserError",
    "benchmark",
    "catalog",
    "check",
    "hookimpl",
    "new_scenario",
    "option",
    "run",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"clforget.{module}"), name)
    raise AttributeError(f"module 'clforget' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
