"""A scenario's probes, logged during training with transformers' `Trainer`."""

import copy
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import mlflow
from peft import PeftModel
from transformers import TrainerCallback
from transformers.integrations import MLflowCallback

from clforget.errors import UserError
from clforget.evaluation.scoring import score
from clforget.integrations.adapters import NOTE, merge
from clforget.integrations.external_models.evaluator import Evaluation, Evaluator, audited_scenario
from clforget.models.live.base import LiveHead, evaluating
from clforget.models.live.views import Unknown
from clforget.models.loading.hub_files import silenced
from clforget.models.loading.peft_merge import unloaded
from clforget.plugin_system.registry import Plugin
from clforget.tracking.mlflow.client import log_new, logged_points
from clforget.tracking.mlflow.environment import mlflow_settings
from clforget.tracking.mlflow.outbox import Point, RunLog
from clforget.tracking.mlflow.uploader import MlflowUploader
from clforget.utils.rng import RngStream
from clforget.utils.sharding import reshard, sharded_modules


class ProbeCallback(TrainerCallback):
    """Scores the probes before training, after each epoch or `every` updates, and at the end.

    The scores go to `trainer.state.log_history` and to MLflow as `score/<name>`: into the active run, or else into
    one of their own. The model is scored where it is, as `audit` would, and training goes on as it would have.
    """

    #: The trainer's other callbacks, which then log the scores too. Only `protect` can tell us of them.
    listeners: Sequence[TrainerCallback] = ()
    #: A block in which the adapters of `protect` are merged.
    merged: Any = nullcontext

    def __init__(
        self,
        scenario: str | Path | Mapping[str, Any] | None = None,
        *,
        every: int | None = None,
        base: str | Path | None = None,
        overrides: Mapping[str, Any] | None = None,
        data_root: str | Path | None = None,
        plugins: Iterable[Plugin] = (),
    ) -> None:
        if every is not None and every < 1:
            raise UserError("every is a number of updates, from 1 up.")
        self._every = every
        config = audited_scenario(scenario, base, {**(overrides or {}), "tasks": []}, plugins)
        self._evaluation = Evaluation(config, data_root)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._key, self._scored_at = uuid.uuid4().hex, None
        self._until_the_end = ExitStack()
        self._uploader: MlflowUploader | None = None
        active = mlflow.active_run()  # now, since Trainer's own MLflow callback ends it before ours is called
        self._active = _ActiveRun(active.info.run_id) if active else None
        self._probe(args, state, control, parts)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._every and state.global_step % self._every == 0:
            self._probe(args, state, control, parts)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._every is None:
            self._probe(args, state, control, parts)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Trainer has put the best weights back by now, and the last step's scores are not theirs.
        with self._until_the_end:
            self._probe(args, state, control, parts, "best/" if args.load_best_model_at_end else "")

    def _probe(self, args: Any, state: Any, control: Any, parts: Mapping[str, Any], prefix: str = "") -> None:
        takes_part = state.is_world_process_zero or sharded_modules(parts["model"])
        if not takes_part or (self._scored_at == state.global_step and not prefix):
            return
        self._scored_at = state.global_step
        with (
            RngStream("probing", device=args.device).active(),
            self._evaluator(parts["model"], parts.get("processing_class"), args.device) as evaluator,
        ):
            scores = {
                prefix + probe.name: score(probe, probe.test, evaluator.answers(probe, shown=False))
                for probe in evaluator.probes
            }
        if not state.is_world_process_zero:
            return
        firsts = {f"score/{name}": next(iter(own.values())) for name, own in scores.items()}
        state.log_history.append({**firsts, "epoch": state.epoch, "step": state.global_step})
        for listener in self.listeners:
            if not isinstance(listener, MLflowCallback):  # it has ended its run by the last scores, so we send those
                listener.on_log(args, state, control, logs=dict(firsts), **parts)
        if self._active:
            self._log(RunLog(self._active.send), scores, state.global_step)
            return
        parameters = {"model": self._evaluation.base.name}
        self._uploader = self._uploader or self._until_the_end.enter_context(MlflowUploader(Path(args.output_dir)))
        outbox = self._uploader.outbox(self._evaluation.config.name)
        with outbox.run(self._key, args.run_name or "Trainer", parameters, sys.maxsize) as log:
            self._log(log, scores, state.global_step)

    @contextmanager
    def _evaluator(self, model: Any, reader: Any, device: Any) -> Iterator[Evaluator]:
        reshard(model)
        with evaluating(model):
            try:
                evaluator = self._evaluation.live_evaluator(model, reader, device)
            except Unknown:
                if sharded_modules(model):
                    raise
                with self._saved_copy(model, reader) as folder:
                    yield self._evaluation.tuned_evaluator(folder, device)
            else:
                head = evaluator.model.pretrained_head
                with head.taking_any_dtype() if isinstance(head, LiveHead) else nullcontext():
                    yield evaluator

    @contextmanager
    def _saved_copy(self, model: Any, reader: Any) -> Iterator[str]:
        """For the few models that cannot be taken apart while they train."""
        with tempfile.TemporaryDirectory() as folder:
            with silenced(), self.merged():
                _whole(model).save_pretrained(folder)
                if hasattr(reader, "save_pretrained"):
                    reader.save_pretrained(folder)
            yield folder

    def _log(self, log: RunLog, scores: Mapping[str, Mapping[str, float | None]], step: int) -> None:
        for name, own in scores.items():
            log.scores(name, own, step)
        log.flush()


class _ActiveRun:
    """The user's MLflow run, where an earlier training may have logged the same scores at the same steps."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._shift: int | None = None

    @mlflow_settings()
    def send(self, points: list[Point]) -> None:
        """Steps go on from the earlier ones, since MLflow shows the value of the highest step as the latest."""
        client = mlflow.MlflowClient()
        logged = logged_points(client, self._run_id)
        if self._shift is None:
            keys, first = {key for key, _, _ in points}, points[0][2]
            last = max((step for key, step in logged if key in keys), default=-1)
            resumes_there = 0 < first == last
            self._shift = 0 if resumes_there else max(0, last + 1 - first)
        shifted = [(key, value, step + self._shift) for key, value, step in points]
        log_new(client, self._run_id, shifted, time.time_ns() // 10**6, logged)


def _whole(model: Any) -> Any:
    """With any adapter merged into a copy, since its base need not be the scenario's model."""
    if isinstance(model, PeftModel) and not model.active_peft_config.is_prompt_learning:
        return unloaded(copy.deepcopy(model).float())  # bf16 would round the update away
    return merge(copy.deepcopy(model)) if hasattr(model, NOTE) else model
