"""The probe that a generative scenario gets if it lists none."""

from itertools import count
from typing import Any

from clforget.kinds.prompted import PromptedKind
from clforget.plugin_system.registry import Registry
from clforget.scenario.schema import Scenario
from clforget.scenario.task_schema import ProbeConfig

DRIFT: dict[str, Any] = {"name": "drift", "kind": "prompts", "data": {"builtin": "questions"}}


def with_default_probe(scenario: Scenario, max_drop: float | None = None) -> Scenario:
    """`probes: []` asks for none."""
    is_generative = any(isinstance(task.task_kind, PromptedKind) for task in scenario.tasks)
    if "probes" in scenario.model_fields_set or scenario.probe_others or not is_generative:
        return scenario
    taken = {entry.name for entry in scenario.entries}
    name = next(name for number in count() if (name := "probe-" * number + DRIFT["name"]) not in taken)
    probe = ProbeConfig.model_validate(DRIFT | {"name": name, "max_drop": max_drop}, context=Registry(installed=False))
    return scenario.model_copy(update={"probes": [probe]})
