"""One MLflow run for each strategy, seed and order."""

import logging
import os
import platform
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from clforget import __version__
from clforget.errors import UserError
from clforget.tracking.files import read_json, safe_name, write_json

DEFAULT_URI = "sqlite:///mlflow.db"
LIBRARIES = ("torch", "transformers", "peft", "avalanche-lib", "datasets", "mlflow")
LINK_FORMAT = 1
#: MLflow allows keys of 250 characters, and ours have a prefix.
LONGEST_NAME = 200
#: By default, a server that is down holds up each call for four minutes.
PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


class Tracker:
    """It uses a client of its own, so it leaves alone any run that the caller has active."""

    def __init__(self, experiment: str, out: Path) -> None:
        self._links = out / "mlflow"
        for name, value in PATIENCE.items():
            os.environ.setdefault(name, value)
        logging.getLogger("mlflow.store").setLevel(logging.WARNING)
        uri = os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI
        lock: Any = nullcontext()
        if uri.startswith("sqlite:///"):
            # MLflow keeps one store a URI, so a relative one would outlive a change of directory.
            database = Path(uri.removeprefix("sqlite:///")).resolve()
            database.parent.mkdir(parents=True, exist_ok=True)
            uri, lock = f"sqlite:///{database}", FileLock(f"{database}.lock")  # two creators would crash
        try:
            with lock:
                self._client = MlflowClient(uri)
                self._experiment = self._find_or_create(experiment)
        except MlflowException as error:
            # The error's own text may repeat the URI, credentials and all.
            raise UserError(
                f"MLflow cannot use MLFLOW_TRACKING_URI ({error.error_code}). It must be a running server or a "
                "database such as sqlite:///mlflow.db. Unset it to log to ./mlflow.db."
            ) from None

    @contextmanager
    def run(self, key: str, name: str, parameters: Mapping[str, Any], tasks_done: int) -> Iterator["RunLog"]:
        """The run that an earlier command began under `key`, or else a new one.

        A run that has scores beyond `tasks_done` is not taken up: those tasks will be trained anew.
        """
        link = self._links / f"{key}.json"
        run_id = self._resumable(read_json(link, LINK_FORMAT)["run_id"], tasks_done) if link.exists() else None
        if run_id is None:
            run_id = self._client.create_run(self._experiment, run_name=name).info.run_id
            versions = {"clforget": __version__, "python": platform.python_version()}
            versions |= {library: version(library) for library in LIBRARIES}
            flat = dict(_flattened({**parameters, "version": versions}))
            self._client.log_batch(run_id, params=[Param(key, value) for key, value in flat.items()])
            write_json(link, LINK_FORMAT, {"run_id": run_id})
        else:
            self._client.update_run(run_id, status="RUNNING")
        try:
            yield RunLog(self._client, run_id)
        except BaseException as error:
            self._client.set_terminated(run_id, "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise
        self._client.set_terminated(run_id)

    def attach(self, run_ids: Sequence[str], files: Sequence[Path]) -> None:
        for run_id, file in product(run_ids, files):
            self._client.log_artifact(run_id, str(file))

    def present(self, run_ids: Sequence[str], name: str) -> list[str]:
        """Those of an earlier command's runs that this store has. If it has none, a new run called `name`."""
        if found := [run_id for run_id in run_ids if self._is_active(run_id)]:
            return found
        run_id = self._client.create_run(self._experiment, run_name=name).info.run_id
        self._client.set_terminated(run_id)
        return [run_id]

    def register(self, run_id: str, model: Path, name: str) -> str:
        """Log the folder of an MLflow model to the run, and return its new version in the registry."""
        place = f"model-{uuid.uuid4().hex[:8]}"  # an earlier version's files must stay as they are
        try:
            with suppress(MlflowException):  # it is there already, or the next call says what is wrong
                self._client.create_registered_model(name)
            self._client.log_artifacts(run_id, str(model), place)
            source = f"{self._client.get_run(run_id).info.artifact_uri}/{place}"
            return str(self._client.create_model_version(name, source, run_id).version)
        except MlflowException as error:
            raise UserError(f"MLflow's registry refused the model {name!r} ({error.error_code}).") from None

    def _find_or_create(self, name: str) -> str:
        """A deleted experiment keeps its name, so the next free one is taken."""
        candidate, number = name, 1
        while (found := self._client.get_experiment_by_name(candidate)) and found.lifecycle_stage != "active":
            number += 1
            candidate = f"{name} ({number})"
        return found.experiment_id if found else self._client.create_experiment(candidate)

    def _is_active(self, run_id: str) -> bool:
        try:
            info = self._client.get_run(run_id).info
        except MlflowException:
            return False
        return info.lifecycle_stage == "active" and info.experiment_id == self._experiment

    def _resumable(self, run_id: str, tasks_done: int) -> str | None:
        if not self._is_active(run_id):
            return None
        ahead = any(key.startswith("score/") and step > tasks_done for key, step in _points(self._client, run_id))
        return None if ahead else run_id


class RunLog:
    """Skips the points that a resumed run already has, which MLflow would keep twice."""

    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self.run_id = run_id
        self._client = client
        self._logged = _points(client, run_id)

    def losses(self, losses: Sequence[Mapping[str, float]], first_step: int) -> None:
        self._log(
            [(f"loss/{_key(n)}", value, s) for s, terms in enumerate(losses, first_step) for n, value in terms.items()]
        )

    def validation(self, name: str, scores: Sequence[float]) -> None:
        self._log([(f"validation/{_key(name)}", score, epoch) for epoch, score in enumerate(scores, 1)])

    def scores(self, name: str, scores: Mapping[str, float | None], step: int) -> None:
        """The first of `scores` is the task's own, and is `score/<name>`. Others go under their metric."""
        groups = ["score", *list(scores)[1:]]
        self._log([(f"{group}/{_key(name)}", v, step) for group, v in zip(groups, scores.values(), strict=True)])

    def diagnostics(self, values: Mapping[str, float | None], step: int) -> None:
        self._log([(f"diagnostics/{_key(name)}", value, step) for name, value in values.items()])

    def layers(self, values: Mapping[str, Mapping[str, float]]) -> None:
        """A layer's step is its position among those that changed."""
        self._log([(f"layers/{_key(n)}", v, s) for n, layers in values.items() for s, v in enumerate(layers.values())])

    def summary(self, values: Mapping[str, float | None]) -> None:
        self._log([(name, value, 0) for name, value in values.items()])

    def _log(self, points: Sequence[tuple[str, float | None, int]]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, step)
            for key, value, step in points
            if value is not None and (key, step) not in self._logged
        ]
        if metrics:
            self._client.log_batch(self.run_id, metrics=metrics)


def _points(client: MlflowClient, run_id: str) -> set[tuple[str, int]]:
    keys = client.get_run(run_id).data.metrics
    return {(key, point.step) for key in keys for point in client.get_metric_history(run_id, key)}


def _key(name: str) -> str:
    """A name keeps its slashes, where MLflow allows them."""
    allowed = all(part and safe_name(part, LONGEST_NAME) == part for part in name.split("/"))
    return name if allowed and len(name) <= LONGEST_NAME else safe_name(name)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{_key(str(name))}.")
        else:
            yield prefix + _key(str(name)), str(value)
