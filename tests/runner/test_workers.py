"""On real Dask clusters, against one process."""

import multiprocessing
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import dask
import pytest
import torch
from mlflow import MlflowClient
from outcomes import assert_logged, final_weights, runs_in, scores, written
from processes import Command, free_port, listens, start_forking, wait_until

import clforget
from clforget import Results, RunsFailed, UserError
from clforget.runner import dask_workers

PLUGIN = """\
import os, time
from pathlib import Path
from clforget import Strategy, hookimpl
from noting_help import FACTOR

class Noting(Strategy):
    name = "noting"

    @hookimpl
    def extra_loss(self, step):
        with open("updates", "a") as file:
            print(os.getpid(), file=file)
        if Path("armed").exists() and len(Path("updates").read_text().split()) == 10:
            Path("armed").rename("waiting")
            time.sleep(600)
        return {"more": FACTOR * step.loss}

@hookimpl
def register_strategies(register):
    register(Noting)
"""


def test_a_scheduler_with_two_workers_of_which_one_is_killed(scenario, store):
    Path("plugins").mkdir()
    Path("plugins/noting.py").write_text(PLUGIN)
    Path("plugins/noting_help.py").write_text("FACTOR = 0.5")
    port, local = free_port(), ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    address, strategies = f"tcp://127.0.0.1:{port}", ["noting", "lora+ewc", "replay"]
    scenario["train"]["max_length"], workers = 5, []
    with ExitStack() as cluster:
        cluster.enter_context(Command("--port", port, *local, main="distributed.cli.dask_scheduler:main"))
        for name in "ab":  # elsewhere, so that they have the plugin only if it is sent
            Path(name).mkdir()
            worker = [address, "--nthreads", 1, "--no-nanny", *local]
            workers += [cluster.enter_context(Command(*worker, main="distributed.cli.dask_worker:main", folder=name))]
        one = clforget.run(scenario | {"name": "one"}, strategies=strategies, plugins="plugins/noting.py", out="one")
        Path("updates").unlink()
        Path("armed").touch()
        wait_until(lambda: listens(port))
        arguments = ["--cluster", address, "--plugin", "plugins/noting.py", "--checkpoint-minutes", 0, "--out", "out"]
        command = Command("run", written(scenario | {"strategies": strategies}), *arguments)
        wait_until(lambda: Path("waiting").exists() or not command.process.is_alive())
        assert command.process.is_alive(), command.output
        os.kill(int(Path("updates").read_text().split()[-1]), signal.SIGKILL)
        assert command.wait() == 0, command.output
        assert ["texts fill all 5 tokens" in own.output for own in (command, *workers)] == [True, False, False]

        results, client, updates = Results.load("out"), MlflowClient(store), Path("updates").read_text().split()
        assert scores(results) == scores(one)
        torch.testing.assert_close(final_weights(results), final_weights(one), atol=0, rtol=0)
        assert (len(updates), len(set(updates))) == (12 + 1, 2)  # the one that it died in is made twice
        assert len(runs_in(client, scenario["name"])) == 3
        for run in results.runs:
            assert_logged(client, run)

        options = {"strategies": "vefa", "trials": 2, "train": {"epochs": 1}}
        assert clforget.tune(scenario, cluster=address, out="there", **options) == clforget.tune(scenario, **options)


def test_workers_of_its_own(scenario, monkeypatch):
    monkeypatch.setattr(dask_workers, "usable_cores", lambda: 2)
    scenario |= {"pretraining": [scenario["probes"].pop()], "diagnostics": ["geometry"]}
    start_forking()
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):  # which imports nothing anew
        side_by_side = clforget.run(scenario, seeds=[0, 1], workers=2, out="workers")
    one = clforget.run(scenario, seeds=[0, 1], out="one")
    assert (scores(side_by_side), side_by_side.plots) == (scores(one), one.plots)


def test_a_run_that_kills_every_worker_fails_alone(scenario, store):
    Path("deadly.py").write_text(
        PLUGIN.replace("from noting_help import FACTOR", "").replace("with open", "os._exit(9)\n        with open")
    )
    start_forking()
    settings = {"distributed.worker.multiprocessing-method": "forkserver", "distributed.scheduler.allowed-failures": 0}
    with (
        dask.config.set(settings),
        pytest.raises(RunsFailed, match="noting: each worker that was given it crashed") as caught,
    ):
        clforget.run(scenario, strategies=["noting", "frozen"], plugins="deadly.py", workers=2)
    assert [run.strategy for run in caught.value.results.runs] == ["frozen"]
    assert sorted(run.info.status for run in runs_in(MlflowClient(store), scenario["name"])) == ["FAILED", "FINISHED"]


def test_a_scheduler_that_dies_is_named(scenario, monkeypatch):
    port, local = free_port(), ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    submit = dask_workers.Workers._submit

    def submit_and_kill(*arguments):
        future = submit(*arguments)
        scheduler.signal(signal.SIGKILL)
        return future

    monkeypatch.setattr(dask_workers.Workers, "_submit", submit_and_kill)
    monkeypatch.setattr(dask_workers, "SECONDS_TO_CONNECT", 2)
    with Command("--port", port, *local, main="distributed.cli.dask_scheduler:main") as scheduler:
        wait_until(lambda: listens(port))
        with pytest.raises(UserError, match="scheduler is gone"):
            clforget.run(scenario, cluster=f"tcp://127.0.0.1:{port}")


def test_a_script_that_a_worker_runs_again_is_told_to_guard_its_call(scenario, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "_inheriting", True, raising=False)  # as spawn sets it
    with pytest.raises(UserError, match="if __name__"):
        clforget.run(scenario, workers=2)


def test_a_scheduler_that_is_not_there_is_named(scenario, monkeypatch):
    monkeypatch.setattr(dask_workers, "SECONDS_TO_CONNECT", 0.3)
    with pytest.raises(UserError, match="no Dask scheduler answers at tcp://127.0.0.1"):
        clforget.run(scenario, cluster=f"tcp://127.0.0.1:{free_port()}")
