"""Taking the outbox to MLflow from a thread, so that a store that is down or slow holds nothing up."""

import logging
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from clforget.errors import UserError
from clforget.tracking.atomic_io import locked, read_if_whole
from clforget.tracking.mlflow.client import MlflowStore, is_refusal, kind_of
from clforget.tracking.mlflow.environment import mlflow_settings
from clforget.tracking.mlflow.outbox import FORMAT, Outbox, messages_in
from clforget.utils import distributed

log = logging.getLogger(__name__)

SECONDS_BETWEEN_ROUNDS = 1.0
#: A post waits this long for a store that has been keeping up, so that its delivery is not timed as training.
WAIT_AFTER_A_POST = 1.0
WAIT_FOR_FIRST_ANSWER = 5.0
#: At the end, how long a store may refuse connections, and how long it may take over one message.
WAIT_IF_DOWN, WAIT_IF_SILENT = 3.0, 20.0
ADVICE = {"begin": ". Set MLFLOW_EXPERIMENT_NAME to an experiment that you may write to, which on Databricks is a path"}


class MlflowUploader:
    """Delivers in order, also what earlier commands and other processes left in `out`."""

    def __init__(self, out: Path) -> None:
        self.store = MlflowStore(out)
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._go_rounds, daemon=True)
        self._nudged = threading.Event()
        self._closed = self._answered = self._given_up = False
        self._keeping_up = True
        self._fault: Exception | None = None
        self._messages_done = 0
        self._put_off: set[Path] = set()
        #: The keys of the runs whose beginning was put off. The rest of their messages waits with it.
        self._not_begun: set[str] = set()
        self._complaints: set[tuple[str, str]] = set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(mlflow_settings())
            stack.callback(self._close)
            distributed.run_on_main(self._start)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if distributed.is_main_process() and (not self.drain() or self._put_off):
                log.warning(
                    "MLflow has not had everything. The rest waits in %s, and goes with the next run or report there",
                    self.store.outbox,
                )

    def outbox(self, experiment: str) -> Outbox:
        return Outbox(self.store.outbox, experiment, self._wait_briefly)

    def drain(self) -> bool:
        """Wait while deliveries go on. Returns whether all have been made."""
        self._nudged.set()
        with self._changed:
            done, since = self._messages_done, time.monotonic()
            while self._waiting() and not self._given_up:
                self._changed.wait(0.1)
                if done != self._messages_done:
                    done, since = self._messages_done, time.monotonic()
                self._given_up = time.monotonic() - since > self._patience()
        return not self._waiting()

    def _patience(self) -> float:
        if self._fault or not self._answered:
            return WAIT_IF_DOWN
        return float("inf") if self.store.is_local else WAIT_IF_SILENT

    def _start(self) -> None:
        self._thread.start()
        with self._changed:
            limit = None if self.store.is_local else WAIT_FOR_FIRST_ANSWER
            self._changed.wait_for(lambda: self._answered or self._fault, limit)
        if (fault := self._fault) and (self.store.is_local or is_refusal(fault)):
            raise UserError(
                f"MLflow cannot use MLFLOW_TRACKING_URI ({kind_of(fault)}). It must be a server that accepts your "
                "credentials, or a database that can be written, such as sqlite:///mlflow.db. "
                "Unset it to log to ./mlflow.db."
            )
        self._keeping_up = self._answered

    def _close(self) -> None:
        self._closed = True
        self._nudged.set()
        if self._thread.is_alive() and not self._fault:  # so that the caller's settings are back when we return
            self._thread.join(SECONDS_BETWEEN_ROUNDS)

    def _wait_briefly(self) -> None:
        self._nudged.set()
        with self._changed:
            if self._keeping_up:
                self._keeping_up = self._changed.wait_for(lambda: not self._waiting(), WAIT_AFTER_A_POST)

    def _waiting(self) -> list[Path]:
        return [file for file in messages_in(self.store.outbox) if file not in self._put_off]

    @mlflow_settings()  # a call to a silent server outlasts the command
    def _go_rounds(self) -> None:
        warned_at = None
        while not self._closed:
            self._nudged.clear()
            try:
                self._go_round()
            except Exception as error:  # MLflow lets through the errors of whatever is behind it
                fatal = not self._answered and (self.store.is_local or is_refusal(error))
                if warned_at != self._messages_done and not fatal:
                    log.warning("MLflow cannot be reached or written to. Work goes on, and is logged once it can")
                warned_at = self._messages_done
                self._tell(_fault=error, _keeping_up=False)
                time.sleep(SECONDS_BETWEEN_ROUNDS)
            else:
                self._nudged.wait(SECONDS_BETWEEN_ROUNDS)

    def _go_round(self) -> None:
        if self._fault or not self._answered:
            self.store.ping()
            self._tell(_answered=True, _fault=None)
        if self._waiting():
            with locked(self.store.outbox):
                for file in self._waiting():
                    if self._closed:
                        return
                    if (message := read_if_whole(file, FORMAT)) is None or self._is_done_with(message):
                        file.unlink()
                    else:
                        self._put_off = self._put_off | {file}
                    self._tell(_messages_done=self._messages_done + 1, _given_up=False)
        self._tell(_keeping_up=True)

    def _is_done_with(self, message: dict[str, Any]) -> bool:
        """What the store does not take is kept for a later command, so that it does not hold up all that follows."""
        action, arguments = message["action"], message["arguments"]
        keys = set(arguments.get("keys") or [arguments.get("key", "")])
        if action == "begin":
            self._not_begun -= keys
        taken = not keys <= self._not_begun and self._deliver(action, message["experiment"], arguments)
        if action == "begin" and not taken:
            self._not_begun |= keys
        return taken and not keys & self._not_begun

    def _deliver(self, action: str, experiment: str, arguments: dict[str, Any]) -> bool:
        store = self.store
        actions: dict[str, Any] = {
            "begin": store.begin,
            "log": store.log,
            "end": store.end,
            "lost": store.lost,
            "attach": store.attach,
        }
        for last_try in (False, True):
            try:
                actions[action](experiment, **arguments)
                return True
            except Exception as error:
                store.ping()
                if last_try and not (is_refusal(error) or action == "attach"):
                    raise
                if last_try and (complaint := (action, kind_of(error))) not in self._complaints:
                    self._complaints.add(complaint)
                    log.warning("MLflow did not take part of a run (%s: %s)%s", *complaint, ADVICE.get(action, ""))
        return False

    def _tell(self, **state: Any) -> None:
        with self._changed:
            vars(self).update(state)
            self._changed.notify_all()
