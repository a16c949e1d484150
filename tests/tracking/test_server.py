"""With a real `mlflow server`."""

import socket
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mlflow import MlflowClient
from outcomes import assert_logged, runs_in, written
from processes import free_port, listens, running, wait_until

import clforget
from clforget import Results, Strategy, hookimpl
from clforget.tracking.mlflow import uploader


@contextmanager
def server(port):
    def healthy():
        assert process.poll() is None
        return listens(port) and urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=120).status == 200

    arguments = ["server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_TRACKING_URI": ""}
    with running(
        "mlflow", *arguments, "--backend-store-uri", "sqlite:///mlflow.db", folder="server", **settings
    ) as process:
        wait_until(healthy)
        yield
    wait_until(lambda: not listens(port))


def test_the_store_ends_complete_though_the_server_goes_down(scenario, monkeypatch, cli, capsys, caplog):
    port, times = free_port(), []
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
    monkeypatch.setattr(uploader, "WAIT_IF_DOWN", 0.5)
    early = cli("run", written(scenario | {"name": "early"}), "--out", "early")
    assert (early.status, "goes with the next run or report" in early.err) == (0, True)
    assert Results.load("early").runs[0].mlflow_run_id == ""
    monkeypatch.setattr(uploader, "WAIT_IF_DOWN", 10)

    with ExitStack() as up:

        class Outage(Strategy):
            name = "outage"

            @hookimpl
            def before_task(self):
                times.append(time.monotonic())
                if len(times) == 2:
                    up.close()
                if len(times) == 4:
                    up.enter_context(server(port))

        up.enter_context(server(port))
        results = clforget.run(scenario, strategies="outage", seeds=[0, 1], plugins=[Outage], out="out")
        assert times[3] - times[1] < 10
        clforget.report("early")
        client = MlflowClient(f"http://127.0.0.1:{port}")
        assert (len(runs_in(client, scenario["name"])), len(runs_in(client, "early"))) == (2, 1)
        for run in [*results.runs, *Results.load("early").runs]:
            assert_logged(client, run)

    assert not Path("mlflow.db").exists()
    assert "hunter2" not in "".join([early.out, early.err, caplog.text, *capsys.readouterr()])
    assert [file for file in Path().rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []


def test_a_server_that_never_answers_holds_nothing_up(scenario, monkeypatch):
    monkeypatch.setattr(uploader, "WAIT_FOR_FIRST_ANSWER", 0.2)
    monkeypatch.setattr(uploader, "WAIT_IF_DOWN", 0.2)
    clforget.run(scenario, out="warm")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        started = time.monotonic()
        (run,) = clforget.run(scenario, out="out").runs
    assert (run.trained_tasks, time.monotonic() - started < 15) == (["first", "second"], True)


def test_a_uri_that_can_never_work_is_reported_before_training_and_without_its_password(scenario, monkeypatch, cli):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "htpp://me:hunter2@127.0.0.1")
    done = cli("run", written(scenario), "--out", "out")
    assert (done.status, "MLFLOW_TRACKING_URI" in done.err, "hunter2" in done.err + done.out) == (2, True, False)
    assert not Path("out/checkpoints").exists()


def test_files_that_the_store_cannot_take_go_with_a_later_command(scenario, store):
    client = MlflowClient(store)
    client.create_experiment(scenario["name"], str(Path("blocked/artifacts").resolve()))
    Path("blocked").touch()  # a file, where a folder is needed
    (run,) = clforget.run(scenario, out="out").runs
    assert client.get_run(run.mlflow_run_id).info.status == "FINISHED"
    Path("blocked").unlink()
    assert client.list_artifacts(run.mlflow_run_id) == []
    clforget.report("out")
    assert_logged(client, run)
