"""The stored formats are as `schemas.json` says, and a change of code alone leaves every checkpoint's key valid."""

import json
import shutil
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import get_type_hints

import pytest
import tiny
from exports import text_task

import clforget
from clforget.commands.audit.findings import Audit, Finding
from clforget.plugin_system.registry import Registry
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.reporting.stats.evidence_file import Evidence
from clforget.tasks.config import Decoding, TrainSettings
from clforget.tasks.metrics.scales import Scale
from clforget.tracking.checkpoints import keys
from clforget.tracking.checkpoints.schema import CheckpointInfo, TaskInfo, TrainingInfo
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.results import Results, RunResult

STORED = Path(__file__).parents[1] / "stored"
SCHEMAS = {
    "results.json": Results,
    "results.json: runs": RunResult,
    "evidence": Evidence,
    "evidence: scales": Scale,
    "audit.json": Audit,
    "audit.json: findings": Finding,
    "checkpoint.json": CheckpointInfo,
    "checkpoint.json: task": TaskInfo,
    "checkpoint.json: record": TrainingInfo,
    "train": TrainSettings,
    "generate": Decoding,
}
PLUGIN = '''
"""A plugin."""
from clforget import Strategy, hookimpl

class Mine(Strategy):
    """It does little."""
    name = "mine"

    @hookimpl
    def extra_loss(self, step):
        return {"mine": step.loss * 2}  # twice

@hookimpl
def register_strategies(register):
    register(Mine)
'''


def keys_of(schema):
    return [field.name for field in fields(schema)] if is_dataclass(schema) else list(get_type_hints(schema))


def test_no_stored_key_is_renamed_or_lost():
    """A new key needs a default or a migration. Then add it to the file."""
    assert {name: keys_of(schema) for name, schema in SCHEMAS.items()} == json.loads(
        Path(__file__).with_name("schemas.json").read_text()
    )


@pytest.mark.parametrize("study", ["format-1", "v1-chat", "v1-images", "v1-nullspace", "today"])
def test_a_checkpoint_of_any_release_is_read_with_exactly_todays_keys(study, bert_folder):
    if study == "today":
        clforget.run({"model": bert_folder, "tasks": [text_task("first", ["a", "b"])[0]]}, out="out")
    else:
        shutil.copytree(STORED / study / "out", "out")
    for key in Results.load("out").runs[-1].checkpoints:
        about = Checkpoint(Path("out"), key).about()
        assert about.keys() - {"state", "checksums", "places", "repeats"} == set(keys_of(CheckpointInfo))
        assert (about["task"].keys(), about["record"].keys()) == (set(keys_of(TaskInfo)), set(keys_of(TrainingInfo)))


def test_a_new_setting_changes_a_key_only_where_it_is_set(bert):
    @dataclass(frozen=True)
    class LaterSettings(TrainSettings):
        new: int = 1

    @dataclass(frozen=True)
    class LaterDecoding(Decoding):
        new: int = 1

    def all_keys(task):
        return keys.training_key(task), keys.scoring_key(task, "test"), keys.decoding_key(task)

    task = tiny.task_for(bert)
    task.fingerprints = {"train": "any"}
    later = [
        all_keys(replace(task, settings=LaterSettings(**vars(task.settings), new=n), decoding=LaterDecoding(new=n)))
        for n in (1, 2)
    ]
    assert later[0] == all_keys(task)
    assert not set(later[1]) & set(later[0])


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ("# twice", "# doubled", True),
        ("It does little.", "It does\n    more.", True),
        ('"""A plugin."""', "", True),
        ('{"mine": step.loss * 2}', "{\n'mine': (step.loss * 2),\n}", True),
        ("* 2", "* 3", False),
        ('"mine": step', '"other": step', False),
    ],
)
def test_a_plugin_goes_by_its_syntax_tree_but_in_a_folder_of_format_1(old, new, stays):
    specs = []
    for name, source in {"before.py": PLUGIN, "renamed.py": PLUGIN.replace(old, new)}.items():
        Path(name).write_text(source)
        specs.append(StrategySpec.parse("mine", Registry([name]).strategies))
    assert (specs[0].fingerprint() == specs[1].fingerprint()) == stays
    assert specs[0].fingerprint(defaults=1) != specs[1].fingerprint(defaults=1)
