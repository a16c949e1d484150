"""Real processes that start at once: each is forked from one that has imported the libraries."""

import multiprocessing
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from pathlib import Path

PRELOADED = [
    *("clforget.api", "clforget.runner.run_all", "clforget.runner.model_loading", "clforget.reporting.terminal"),
    *("mlflow.store.tracking.sqlalchemy_store", "peft", "transformers.models.bert.modeling_bert"),
    *(
        "clforget.runner.dask_workers",
        "clforget.commands.tune.search",
        "sklearn.metrics",
        "transformers.models.auto.tokenization_auto",
    ),
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


def start_forking():
    """For a library that would otherwise have other modules imported."""
    forkserver.ensure_running()


class Command:
    """A command line, ours by default, in a process of its own. `before` is called there first."""

    def __init__(self, *arguments, before=None, main="clforget.cli:main", folder=".", **environment):
        self._log = Path(f"{uuid.uuid4().hex}.log").resolve()
        details = list(map(str, arguments)), {**os.environ, **environment}, self._log, before, main, folder
        self.process = _context.Process(target=_main, args=details)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    def wait(self, seconds=180):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self.output)
        return self.process.exitcode

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, number)

    @property
    def output(self):
        return self._log.read_text(errors="replace")


def _main(arguments, environment, log, before, main, folder):
    import torch

    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = [main, *arguments]
    if before:
        before()
    pkgutil.resolve_name(main)()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(holds, seconds=180):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(module, *arguments, folder, **environment):
    """`python -m module`, which is killed at the end with all that it started."""
    Path(folder).mkdir(exist_ok=True)
    command, variables = [sys.executable, "-m", module, *map(str, arguments)], {**os.environ, **environment}
    process = subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
