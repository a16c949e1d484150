"""`clforget check`: what a scenario reads, and what its runs will take."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from clforget.plugin_system.registry import Plugin, Registry
from clforget.runner.request import parse_specs, prepare_data
from clforget.scenario.default_probe import with_default_probe
from clforget.scenario.loader import ScenarioSource, load_scenario


def check(
    scenario: ScenarioSource,
    *,
    strategies: str | Sequence[str] | None = None,
    estimate: bool = False,
    overrides: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    plugins: Iterable[Plugin] = (),
) -> dict[str, Any]:
    """Validate a scenario, read its data, and say what was read. No weights are loaded.

    With `estimate`, also say how much memory and disk each strategy will take.
    """
    work = partial(check_in_this_process, scenario, strategies, estimate, overrides, data_root, plugins)
    if not estimate:
        return work()
    from joblib.externals.loky import ProcessPoolExecutor

    # A plugin may cache a tensor from the dry run, which has no values and would spoil the caller's later runs.
    with ProcessPoolExecutor(1) as process:
        return process.submit(work).result()


def check_in_this_process(
    scenario: ScenarioSource,
    strategies: str | Sequence[str] | None,
    estimate: bool,
    overrides: Mapping[str, Any] | None,
    data_root: str | Path | None,
    plugins: Iterable[Plugin],
) -> dict[str, Any]:
    known = Registry(plugins)
    config = with_default_probe(load_scenario(scenario, overrides, known))
    specs = parse_specs(strategies, config, known)
    prepared = prepare_data(config, data_root)

    from clforget.scenario.check import describe

    found = describe(prepared) | {"strategies": [spec.text for spec in specs], "estimates": {}}
    if estimate:
        from clforget.runner.estimate import estimates

        found["estimates"] = estimates(prepared, specs)
    return found
