"""`KILLS=100 pytest -s tests/runner/test_kills.py` is the long form, which takes in every strategy."""

import os
import random
import resource
import signal
import sys
from collections import Counter
from functools import partial
from itertools import count, cycle
from pathlib import Path

import torch
from mlflow import MlflowClient
from outcomes import assert_logged, final_weights, runs_in, scores, series, written
from processes import Command

import clforget
from clforget import Results
from clforget.tracking.atomic_io import claimed
from clforget.tracking.checkpoints.serialization import Bundle

KILLS = int(os.environ.get("KILLS", 8))
GROUPS = [
    ["si", "lora+ewc", "replay(size=9)"],
    [
        "coai(anchor='previous', projector=True)",
        "nullspace",
        "olora",
        "agem",
        "lwf",
        "joint",
        "naive+train(patience=1)",
    ],
    ["vefa", "frozen", "mas", "l2sp", "wise_ft", "isolated", "ranpac(features=40)"],
    ["lorfa", "vera", "bitfit", "adapter", "scl", "r3f", "freelb"],
]


def die_at_a_write(number):
    """Just before a file is opened for writing, put in its place or removed."""
    writes = count(1)

    def watch(event, arguments):
        writing = event in ("os.rename", "os.remove") or (event == "open" and "w" in str(arguments[1]))
        if writing and next(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def limit_files(size, *, fatal):
    """No file can grow past `size`: as a full disk, or as a kill in the middle of a write."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def break_off(way, arguments, generator):
    """Returns the exit status, which is 0 if the command ended first."""
    size = generator.randint(3000, 40_000)
    before = {
        "at a write": partial(die_at_a_write, generator.randint(1, 200)),
        "inside a write": partial(limit_files, size, fatal=True),
        "full disk": partial(limit_files, size, fatal=False),
    }
    command = Command(*arguments, before=before.get(way))
    if way not in before:
        command.process.join(generator.uniform(0.5, 5))
        command.signal(getattr(signal, way))
    status = command.wait()
    expected = {"full disk": [2], "inside a write": [-signal.SIGXFSZ], "SIGINT": [130, -signal.SIGINT]}
    assert status in [0, *expected.get(way, [-signal.SIGKILL])], command.output
    assert way == "SIGINT" or "Traceback" not in command.output
    return status


def test_a_command_that_is_killed_again_and_again_ends_as_an_unbroken_one(scenario, store, monkeypatch):
    generator, kills, unbroken = random.Random(KILLS), Counter(), {}
    ways = cycle(["SIGKILL", "at a write", "SIGINT", "at a write", "inside a write", "SIGKILL", "full disk"])
    for task in scenario["tasks"]:
        task["limit"] = {"validation": 4}
    for number, group in enumerate(cycle(range(len(GROUPS)))):
        if group not in unbroken:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
            unbroken[group] = clforget.run(scenario, strategies=GROUPS[group], out=f"unbroken-{group}")
        name, out = f"{scenario['name']} {number}", Path(f"broken-{number}")
        uri = f"sqlite:///{Path(f'{number}.db').resolve()}" if number % 2 else store  # kills also hit its creation
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        arguments = ["run", written(scenario | {"name": name}), "--out", out, "--checkpoint-minutes", 0]
        arguments += [word for strategy in GROUPS[group] for word in ("-s", strategy)]
        for _ in range(min(15, KILLS - kills.total())):
            if not break_off(way := next(ways), arguments, generator):
                break
            kills[way] += 1
        last = Command(*arguments)
        assert last.wait() == 0, last.output
        assert "damaged" not in last.output

        results, client = Results.load(out), MlflowClient(uri)
        assert scores(results) == scores(unbroken[group])
        torch.testing.assert_close(final_weights(results), final_weights(unbroken[group]), atol=0, rtol=0)
        assert len(runs_in(client, name)) == len(results.runs)
        for run, same in zip(results.runs, unbroken[group].runs, strict=True):
            assert_logged(client, run)
            assert series(client, run, "loss/task") == series(MlflowClient(store), same, "loss/task")
        assert [path for path in out.rglob("*") if path.name.startswith(("inside-", ".unfinished", ".tmp"))] == []
        if kills.total() == KILLS:
            break
    print(f"{number + 1} studies, {dict(kills)}")


def test_what_a_kill_leaves_in_any_folder_that_is_written_to_is_cleared_away(scenario):
    out = Path("out")
    scenario |= {"diagnostics": ["geometry", "layers"]}
    clforget.tune(scenario, strategies="lora", trials=1, out=out)
    clforget.run(scenario, strategies="lora", out=out)
    folders = {file.parent for file in out.rglob("*") if file.is_file()}
    assert {out / "ledger", out / "inputs", out / "tuning" / "trials"} <= folders
    for folder in [*folders, out / "mine"]:
        folder.mkdir(exist_ok=True)
        (folder / ".unfinished-0.json").touch()
    features = next(out.glob("checkpoints/*/features-*"))
    (features / "checkpoint.json").rename(features / ".tmp0")

    with claimed(out):
        Bundle(features).write({}, torch.ones(1), {})
    assert [*out.rglob(".unfinished*"), *out.rglob(".tmp*")] == [out / "mine" / ".unfinished-0.json"]
