"""From a scenario to an Avalanche benchmark, and from any benchmark to tasks."""
