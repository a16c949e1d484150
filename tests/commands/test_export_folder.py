"""The folder that an export goes to ends with one whole export, or stays as it was."""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import clforget
from clforget import UserError
from clforget.commands.export.destination import Destination, seal

STORED = Path(__file__).parents[1] / "stored" / "v1-images" / "export"


@pytest.fixture
def results(scenario):
    return clforget.run(scenario | {"probes": []}, strategies="vefa")


def contents(folder="model"):
    return {file.name: file.is_file() and file.read_bytes() for file in Path(folder).iterdir()}


def test_only_the_very_same_export_is_replaced_unasked(results):
    def refused(message, **options):
        before = contents()
        with pytest.raises(UserError, match=message):
            clforget.export(results, to="model", **options)
        assert contents() == before

    first = contents(clforget.export(results, to="model"))
    assert contents(clforget.export(results, to="model")) == first
    refused("another export.*--overwrite", task="first")
    Path("model/model.safetensors").write_text("trained further")
    refused("model.safetensors has changed.*--overwrite")
    Path("model/adapter_config.json").write_text("mine")
    refused("adapter_config.json is not clforget's", overwrite=True, adapter=True)
    refused("adapter_config.json is not clforget's", overwrite=True)
    Path("model/adapter_config.json").rename("model/notes.txt")
    assert contents(clforget.export(results, to="model", overwrite=True)) == first | {"notes.txt": b"mine"}


def test_an_export_of_format_1_is_recognised(results):
    shutil.copytree(STORED, "model")
    with pytest.raises(UserError, match="--overwrite"):
        clforget.export(results, to="model")
    assert "preprocessor_config.json" not in contents(clforget.export(results, to="model", overwrite=True))


@pytest.mark.parametrize("overwrite", [False, True])
def test_exports_at_once_leave_one_whole(overwrite):
    together = Barrier(6)

    def export(name):
        destination = Destination(Path("model"), name, overwrite=overwrite)
        with destination.staging() as folder:
            for number in range(20):
                (folder / f"{name}{number}").write_text(name)
            seal(folder, {"identity": name})
            together.wait()
            with destination.taking(folder):
                pass

    with ThreadPoolExecutor(6) as pool:
        faults = [job.exception() for job in [pool.submit(export, name) for name in "abcdef"]]
    found = contents()
    about = json.loads(found.pop("clforget.json"))
    assert found == {f"{about['identity']}{number}": about["identity"].encode() for number in range(20)}
    assert [type(fault) for fault in faults if fault] == [UserError] * (0 if overwrite else 5)


def test_a_disk_without_room_leaves_the_earlier_export(results):
    before, limits = contents(clforget.export(results, to="model")), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (100, 1500, 10_000):  # at which Python, tokenizers and safetensors each fail in their own way
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(UserError, match="cannot be written to model: .*File too large"):
                clforget.export(results, to="model", task="first", overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents() == before


def test_a_place_where_no_folder_can_be_made_gives_a_clear_error(results):
    Path("file").touch()
    with pytest.raises(UserError, match="cannot be written to file/model"):
        clforget.export(results, to="file/model")


def test_a_shared_heads_card_names_no_one_task_and_all_files_are_as_readable(scenario):
    results = clforget.run(scenario | {"heads": "shared", "probes": []}, strategies=["frozen"])
    folder = clforget.export(results, to="shared")
    card = (folder / "README.md").read_text()
    assert "It answers all of those tasks with one head." in card and "Base model" not in card
    Path("mine.txt").touch()
    assert {file.stat().st_mode for file in folder.iterdir()} == {Path("mine.txt").stat().st_mode}
