"""A study's runs side by side on Dask. Each worker opens the study once, and then makes one run at a time."""

import logging
import os
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import dask
import torch
from distributed import Client, Future, KilledWorker, LocalCluster, get_worker

from clforget import __version__
from clforget.errors import UserError, within
from clforget.plugin_system.strategy_spec import StrategySpec
from clforget.runner.failures import Failure
from clforget.runner.request import UNGUARDED, Request
from clforget.runner.study import Plan, Study
from clforget.tracking.atomic_io import write_text
from clforget.tracking.mlflow.outbox import Outbox
from clforget.utils.code_hashing import own_files
from clforget.utils.process import tune_process, usable_cores

SECONDS_TO_CONNECT, SECONDS_BETWEEN_LOOKS = 10, 0.1
SCHEDULER_LOST = "the Dask scheduler is gone. Once it is back, the same command resumes from the checkpoints."
#: Holds the command's token, by which a worker knows that it sees the same folder.
MARK = ".command"


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker needs to open the same study."""

    token: str
    version: str
    request: Request
    #: For each plugin file, by its place among the plugins: its content, and that of the files that it imports.
    plugin_files: dict[int, dict[str, bytes]]
    folder: Path
    outbox: Path
    #: For workers of our own. Others have as many as Dask gave them.
    threads: int | None


class Workers:
    def __init__(self, client: Client, worker_config: WorkerConfig) -> None:
        self._client, self._token = client, worker_config.token
        try:
            self._worker_config = cloudpickle.dumps(worker_config)
        except Exception as error:  # pickling lets through whatever an object raises
            raise UserError(f"the scenario, the model or a plugin cannot be sent to the workers: {error}") from None

    def each(self, study: Study, work: Callable[..., Any], plans: Sequence[Plan]) -> Iterator[tuple[int, Any]]:
        """A worker is given one run at a time, since Dask blames its death on all that it was given."""
        waiting = deque(range(len(plans)))
        given: dict[Future, tuple[int, str | None]] = {}
        while waiting or given:
            for worker in self._idle([worker for _, worker in given.values()])[: len(waiting)]:
                number = waiting.popleft()
                given[self._submit(study, work, plans[number], worker)] = number, worker
            if not (ended := [future for future in given if future.done()]):
                time.sleep(SECONDS_BETWEEN_LOOKS)
            for future in ended:
                number, _ = given.pop(future)
                yield number, self._outcome(future, study, plans[number].name)

    def _idle(self, busy: Sequence[str | None]) -> list[str | None]:
        """With no workers, one run waits for any, which makes an adaptive cluster start one."""
        try:
            workers = list(self._client.nthreads()) or [None]
        except (OSError, RuntimeError, AttributeError):  # the last from a client that has closed itself
            raise UserError(SCHEDULER_LOST) from None
        return [worker for worker in workers if worker not in busy][: max(0, len(workers) - len(busy))]

    def _submit(self, study: Study, work: Callable[..., Any], plan: Plan, worker: str | None) -> Future:
        # A worker has its own classes for the parts of a strategy, so they go by name.
        parts = [(part.name, options) for part, options in plan.spec.parts]
        job = work, replace(plan, spec=replace(plan.spec, parts=[])), parts, study.pretraining
        place = {"workers": [worker], "allow_other_workers": True} if worker else {}
        return self._client.submit(
            perform, self._token, self._worker_config, cloudpickle.dumps(job), pure=False, **place
        )

    def _outcome(self, future: Future, study: Study, name: str) -> Any:
        if future.cancelled():
            raise UserError(SCHEDULER_LOST)
        try:
            return future.result()
        except KilledWorker:
            failure = Failure(name, "each worker that was given it crashed. They may have run out of memory.")
            study.outbox.post("lost", name=name, cause=failure.cause)
            return failure


@contextmanager
def started(request: Request, outbox: Outbox) -> Iterator[Workers]:
    token = uuid.uuid4().hex
    files = {n: _with_imports(Path(p)) for n, p in enumerate(request.plugins) if isinstance(p, str | Path)}
    threads = None if request.cluster else max(1, usable_cores() // request.workers)
    portable = replace(request, workers=1, cluster=None, quiet=True)
    with ExitStack() as stack:
        stack.callback(write_text(request.folder / MARK, token).unlink, missing_ok=True)
        try:
            cluster = request.cluster or stack.enter_context(_local_cluster(request.workers))
        except RuntimeError as error:
            raise UserError(UNGUARDED) from error
        try:
            client = stack.enter_context(Client(cluster, timeout=SECONDS_TO_CONNECT, set_as_default=False))
        except (OSError, ValueError, TypeError, RuntimeError):
            raise UserError(f"no Dask scheduler answers at {cluster}. Give its address: tcp://HOST:PORT.") from None
        if not client.nthreads():
            logging.getLogger(__name__).warning("the cluster has no workers yet, so the runs wait for them")
        yield Workers(client, WorkerConfig(token, __version__, portable, files, Path.cwd(), outbox.folder, threads))


@contextmanager
def _local_cluster(workers: int) -> Iterator[LocalCluster]:
    # Dask would set one thread for everything, in this process's own environment.
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": {}}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


def _with_imports(plugin: Path) -> dict[str, bytes]:
    folder = plugin.resolve().parent
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in own_files(plugin.resolve(), folder)}


class _WorkerState:
    """The study that this worker has open. Runs use the process's random generators, so they take turns."""

    lock = threading.Lock()
    token: str | None = None
    worker_config: WorkerConfig
    study: Study
    plugins = ExitStack()


def perform(token: str, worker_config: bytes, job: bytes) -> Any:
    """On a worker."""
    with _WorkerState.lock:
        if _WorkerState.token != token:
            _WorkerState.token, _WorkerState.worker_config = None, cloudpickle.loads(worker_config)
            with within(f"worker {get_worker().name}"):
                _WorkerState.study, _WorkerState.token = _open(_WorkerState.worker_config), token
        study, (work, plan, parts, pretraining) = _WorkerState.study, cloudpickle.loads(job)
        torch.set_num_threads(_WorkerState.worker_config.threads or get_worker().state.nthreads)
        spec: StrategySpec = replace(plan.spec, parts=[(study.registry.strategies[name], own) for name, own in parts])
        with chdir(_WorkerState.worker_config.folder):
            study.start_after(pretraining)
            return study.attempt(work, replace(plan, spec=spec))


def _open(worker_config: WorkerConfig) -> Study:
    if worker_config.version != __version__:
        raise UserError(f"it has clforget {__version__}, and this command {worker_config.version}. Install the same.")
    mark = worker_config.outbox.parents[1] / MARK
    if not (
        worker_config.folder.is_dir() and mark.is_file() and mark.read_text(encoding="utf-8") == worker_config.token
    ):
        raise UserError(
            f"it does not see {worker_config.folder} and {mark.parent}. Use a file system that all machines share."
        )
    request, number = replace(worker_config.request, plugins=_unpacked_plugins(worker_config)), get_worker().name
    if worker_config.threads:
        tune_process()
        os.environ["RAYON_NUM_THREADS"] = str(worker_config.threads)  # the tokenizers'
        if request.device in ("auto", "cuda") and torch.cuda.is_available():
            request = replace(request, device=f"cuda:{number % torch.cuda.device_count()}")
    logging.disable(logging.WARNING)  # the command has given these warnings already
    try:
        with chdir(worker_config.folder):
            study = request.open_study(request.prepare(), Outbox(worker_config.outbox, request.name))
            for reader in study.orders.values():
                reader.task_sequence()  # tokenising has warnings of its own
    finally:
        logging.disable(logging.NOTSET)
    # A run records the plugin files that the user named, and not this worker's copies.
    named = {str(request.plugins[n]): str(worker_config.request.plugins[n]) for n in worker_config.plugin_files}
    for table in (study.registry.strategies, study.registry.kinds):
        table.origins.update({name: named.get(origin, origin) for name, origin in table.origins.items()})
    return study


def _unpacked_plugins(worker_config: WorkerConfig) -> list[Any]:
    _WorkerState.plugins.close()  # the last study's, so that none of their modules is found again
    plugins = list(worker_config.request.plugins)
    for number, files in worker_config.plugin_files.items():
        folder = Path(_WorkerState.plugins.enter_context(tempfile.TemporaryDirectory())).resolve()
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        plugins[number] = folder / next(iter(files))
    return plugins
