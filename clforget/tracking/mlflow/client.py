"""The MLflow store. Each of the outbox's actions can be done twice with the effect of once."""

import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from clforget.errors import UserError
from clforget.tracking.atomic_io import read_if_whole, write_checked
from clforget.tracking.mlflow.database import SQLITE, Database
from clforget.tracking.mlflow.outbox import Point
from clforget.tracking.mlflow.redaction import redacted_cause, redacted_file
from clforget.utils.hashing import digest

LINK_FORMAT = 1
DEFAULT_URI = "sqlite:///mlflow.db"
#: The files cover all runs, so a copy in each would grow with the square of their number. The others get a tag.
RUNS_WITH_FILES, FILES_TAG = 10, "clforget.artifacts_in"
IDENTITY_TAG, CAUSE_TAG, SCENARIO_TAG = "clforget.run", "clforget.cause", "clforget.scenario"
LONGEST_CAUSE, LONGEST_EXPERIMENT = 5000, 240
#: Any account may ask for an experiment that does not exist. Databricks takes only paths as names.
NO_EXPERIMENT = "/clforget-no-such-experiment"


class MlflowStore:
    """It has a client of its own, so it leaves alone any run that the caller has active.

    MLflow's errors may repeat the URI, credentials and all, so their text is never shown.
    """

    def __init__(self, out: Path) -> None:
        self._out = out.resolve()
        logging.getLogger("mlflow.store").setLevel(logging.CRITICAL)
        self._uri = (os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI).strip()
        self._chosen_experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self.is_local = self._uri.startswith(SQLITE)
        self._database = database = Database(self._uri) if self.is_local else None
        self._name = digest(re.sub(r"//.*@|[?].*", "", SQLITE + str(database.file) if database else self._uri))[:8]
        #: What was meant for one store does not go to another.
        self.outbox = self._out / "mlflow" / f"outbox-{self._name}"
        self._experiments: dict[str, str] = {}
        self._logged: dict[str, set[tuple[str, int]]] = {}
        #: The key of each run that has begun and not ended, by its name.
        self._open: dict[str, str] = {}

    @cached_property
    def client(self) -> MlflowClient:
        if self._database is None:
            return MlflowClient(self._uri)
        self._database.create()
        return MlflowClient(self._database.uri)

    def ping(self) -> None:
        """Also forgets what it knew of the runs, since a call that failed may still have been carried out."""
        self._logged.clear()
        self._experiments.clear()
        try:
            self.client.get_experiment_by_name(NO_EXPERIMENT)
        except MlflowException as error:
            if not is_refusal(error):
                raise
            self.client.search_experiments(max_results=1)  # only if this is refused too is the account at fault

    def run_id(self, key: str) -> str:
        """Empty until the run's beginning has been delivered."""
        return self._run_ids(key).get(self._name, "")

    def begin(self, experiment: str, key: str, name: str, parameters: Mapping[str, str], tasks_done: int) -> None:
        """A run that has scores beyond `tasks_done` is not resumed: those tasks will be trained anew."""
        identity = digest(str(self._out), key)
        ours = (run for run in self._linked(key) if run.info.experiment_id == self._experiment(experiment))
        run = next(ours, None) or self._tagged(experiment, identity)
        if run is not None:
            self._logged[run.info.run_id] = points = logged_points(self.client, run.info.run_id)
            if any(metric.startswith("score/") and step > tasks_done for metric, step in points):
                run = None
        if run is None:
            tags = {IDENTITY_TAG: identity, SCENARIO_TAG: experiment[:LONGEST_EXPERIMENT]}
            run = self.client.create_run(self._experiment(experiment), run_name=name, tags=tags)
            self._logged[run.info.run_id] = set()
        else:
            self.client.update_run(run.info.run_id, status="RUNNING")
            if CAUSE_TAG in run.data.tags:
                self.client.delete_tag(run.info.run_id, CAUSE_TAG)
        if new := [Param(*parameter) for parameter in parameters.items() if parameter[0] not in run.data.params]:
            self.client.log_batch(run.info.run_id, params=new)
        write_checked(self._link(key), LINK_FORMAT, {"run_ids": self._run_ids(key) | {self._name: run.info.run_id}})
        self._open[name] = key

    def log(self, experiment: str, key: str, points: Sequence[Point], timestamp: int) -> None:
        if (run_id := self.run_id(key)) not in self._logged:
            self._logged[run_id] = logged_points(self.client, run_id)
        log_new(self.client, run_id, points, timestamp, self._logged[run_id])

    def end(self, experiment: str, key: str, status: str, cause: str | None = None, redacted: bool = False) -> None:
        run_id = self.run_id(key)
        if cause:
            self.client.set_tag(run_id, CAUSE_TAG, cause[:LONGEST_CAUSE] if redacted else redacted_cause(cause))
        self.client.set_terminated(run_id, status)
        self._logged.pop(run_id, None)
        self._open = {name: other for name, other in self._open.items() if other != key}

    def lost(self, experiment: str, name: str, cause: str) -> None:
        """For a run whose process died, and so could not say."""
        if name in self._open:
            self.end(experiment, self._open[name], "FAILED", cause, redacted=True)

    def attach(self, experiment: str, keys: Sequence[str], files: Sequence[str], examples: bool = False) -> None:
        paths = [path for file in files if (path := (self._out / file).resolve()).is_relative_to(self._out)]
        with tempfile.TemporaryDirectory() as folder:
            sent = [path if examples else redacted_file(path, Path(folder)) for path in paths if path.exists()]
            run_ids = self._recipients(experiment, keys, Path(files[0]).stem)
            for run_id, path in product(run_ids[:RUNS_WITH_FILES], filter(None, sent)):
                self.client.log_artifact(run_id, str(path))
            for run_id in run_ids[RUNS_WITH_FILES:]:
                self.client.set_tag(run_id, FILES_TAG, run_ids[0])

    def register(
        self, experiment: str, key: str, model: Path, name: str, description: str, tags: Mapping[str, str]
    ) -> str:
        """Log the folder of an MLflow model to the run, and return its new version in the registry."""
        place = f"model-{uuid.uuid4().hex[:8]}"  # an earlier version's files must stay as they are
        try:
            (run_id,) = self._recipients(experiment, [key], "export")
            with suppress(MlflowException):  # it is there already, or the next call says what is wrong
                self.client.create_registered_model(name)
            self.client.log_artifacts(run_id, str(model), place)
            source = f"{self.client.get_run(run_id).info.artifact_uri}/{place}"
            return str(
                self.client.create_model_version(name, source, run_id, dict(tags), description=description).version
            )
        except (MlflowException, OSError) as error:
            raise UserError(f"MLflow's registry did not take the model {name!r} ({kind_of(error)}).") from None

    def _recipients(self, experiment: str, keys: Sequence[str], name: str) -> list[str]:
        """Those of the runs that this store has, ready to take files. If it has none, a new run called `name`."""
        runs = [run for key in keys if (run := next(self._linked(key), None))]
        if not runs:
            runs = [self.client.create_run(self._experiment(experiment), run_name=name)]
            self.client.set_terminated(runs[0].info.run_id)
        for run in runs:
            if self._database:
                self._database.follow_project(self.client.get_experiment(run.info.experiment_id).artifact_location)
            _artifact_repos_cache.pop(run.info.run_id, None)  # it goes by the id, which a copy of the run has too
        return [run.info.run_id for run in runs]

    def _link(self, key: str) -> Path:
        return self._out / "mlflow" / f"{key}.json"

    def _run_ids(self, key: str) -> dict[str, str]:
        """By the store that each is in."""
        return (read_if_whole(self._link(key), LINK_FORMAT) or {}).get("run_ids", {})

    def _linked(self, key: str) -> Iterator[Run]:
        """Under any store's name, since this one may have moved."""
        candidates = dict.fromkeys([self.run_id(key), *self._run_ids(key).values()])
        return filter(None, map(self._active, candidates))

    def _experiment(self, name: str) -> str:
        """A deleted experiment keeps its name, so the next free one is taken."""
        wanted = self._chosen_experiment or name[:LONGEST_EXPERIMENT]
        candidate, number = wanted, 1
        while name not in self._experiments:
            if (found := self.client.get_experiment_by_name(candidate)) is None:
                location = self._database.new_location() if self._database else None
                try:
                    self._experiments[name] = self.client.create_experiment(candidate, location)
                except MlflowException:  # unless another process has just made it
                    if self.client.get_experiment_by_name(candidate) is None:
                        raise
            elif found.lifecycle_stage == "active":
                self._experiments[name] = found.experiment_id
            else:
                number += 1
                candidate = f"{wanted} ({number})"
        return self._experiments[name]

    def _active(self, run_id: str) -> Run | None:
        try:
            run = self.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _tagged(self, experiment: str, identity: str) -> Run | None:
        """The latest, for when a kill came between making a run and noting its id."""
        wanted = f"tags.`{IDENTITY_TAG}` = '{identity}'"
        return next(iter(self.client.search_runs([self._experiment(experiment)], wanted, max_results=1)), None)


def logged_points(client: MlflowClient, run_id: str) -> set[tuple[str, int]]:
    keys = client.get_run(run_id).data.metrics
    return {(key, point.step) for key in keys for point in client.get_metric_history(run_id, key)}


def log_new(
    client: MlflowClient, run_id: str, points: Sequence[Point], timestamp: int, logged: set[tuple[str, int]]
) -> None:
    """Skips the points that are `logged` already, which MLflow would keep twice."""
    if metrics := [Metric(key, value, timestamp, step) for key, value, step in points if (key, step) not in logged]:
        client.log_batch(run_id, metrics=metrics)
        logged.update((metric.key, metric.step) for metric in metrics)


def kind_of(error: BaseException) -> str:
    return error.error_code if isinstance(error, MlflowException) else type(error).__name__


def is_refusal(error: BaseException) -> bool:
    """Whether the URI or its credentials are at fault, so that waiting would not help."""
    status = error.get_http_status_code() if isinstance(error, MlflowException) else 500
    return isinstance(error, ImportError) or (status < 500 and status not in (408, 429))
