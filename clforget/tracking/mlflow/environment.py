"""MLflow reads its settings from the environment, which we share with whoever calls us."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

DEFAULTS = {
    # By default, a server that is down holds up each call for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # Its links to a run would show the credentials in the URI.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true"}

_lock = threading.Lock()
_open_blocks = 0
_callers: dict[str, str | None] = {}


@contextmanager
def mlflow_settings() -> Iterator[None]:
    """A block with our settings. The caller's come back when the last such block ends, in whichever thread."""
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _callers.update({name: os.environ.get(name) for name in DEFAULTS | NO_TELEMETRY})
            os.environ.update({name: DEFAULTS[name] for name in DEFAULTS if name not in os.environ} | NO_TELEMETRY)
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            for name, value in _callers.items() if not _open_blocks else ():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
