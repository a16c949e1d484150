"""MLflow's store as a SQLite file, with its artifacts in `mlruns/` beside it."""

import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import make_url

from clforget.tracking.atomic_io import UNFINISHED

SQLITE, ARTIFACTS = "sqlite:///", "mlruns"
#: The columns in which MLflow records where artifacts are.
LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class Database:
    def __init__(self, uri: str) -> None:
        self._url = make_url(uri)
        written = Path(self._url.database or "")
        self.file = written.resolve()
        #: MLflow keeps one store a URI, so a relative one would outlive a change of directory.
        self.uri = self._uri_of(self.file)
        in_project = not written.is_absolute() and self.file.is_relative_to(Path.cwd().resolve())
        self._project = Path.cwd().resolve() if in_project else self.file.parent

    def create(self) -> None:
        """Under another name first: two creators would crash, and a killed one would leave half of the tables."""
        if self._exists():
            return
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore  # slow, and a server needs none

        file = self.file
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            if not self._exists():
                for leftover in file.parent.iterdir():
                    if leftover.name.startswith(f"{UNFINISHED}{file.name}-"):
                        leftover.unlink()
                temporary = file.with_name(f"{UNFINISHED}{file.name}-{uuid.uuid4().hex}")
                store = SqlAlchemyStore(self._uri_of(temporary), (self._project / ARTIFACTS).as_uri())
                store.engine.dispose()  # Windows renames no file that is open
                temporary.replace(file)

    def new_location(self) -> str:
        """For an experiment's artifacts. MLflow's own choice is a plain path, which it later decodes as a URI."""
        return (self._project / ARTIFACTS / uuid.uuid4().hex[:12]).as_uri()

    def follow_project(self, location: str) -> None:
        """If the project was copied or moved here, point the experiment at `location` to this folder.

        MLflow records absolute paths, and has no call that changes them.
        """
        old = Path(local_file_uri_to_path(location))
        if not old.is_absolute() or old.parent.name != ARTIFACTS:
            return
        origin, new = old.parents[1].resolve(), self._project / ARTIFACTS / old.name
        # Otherwise a project elsewhere shares this database, and the artifacts are where they belong.
        came_here = new.exists() or not origin.exists() or (origin / self.file.relative_to(self._project)).exists()
        if origin == self._project or not came_here:
            return
        with closing(sqlite3.connect(self.file, timeout=60)) as connection, connection:
            for table, column in LOCATIONS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"old": location, "new": new.as_uri()},
                )

    def _exists(self) -> bool:
        return self.file.exists() and self.file.stat().st_size > 0

    def _uri_of(self, file: Path) -> str:
        return self._url.set(database=str(file)).render_as_string()
