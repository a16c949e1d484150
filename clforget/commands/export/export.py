"""`clforget export`."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from clforget import __version__
from clforget.commands.export.destination import Destination, seal
from clforget.commands.export.mlflow_registry import save_for_mlflow
from clforget.commands.export.model_card import description, model_card, registry_tags
from clforget.commands.export.save import Scored, save_model
from clforget.commands.export.select_run import finding_base, load_learner, select_run, shared_source
from clforget.commands.export.verify import check_export
from clforget.errors import UserError, within
from clforget.models.fast.bitsandbytes_import import import_bitsandbytes
from clforget.models.hf.vision import load_processor
from clforget.models.loading.hub_files import loading, silenced, trusting
from clforget.models.loading.saved_model import adapter_at
from clforget.plugin_system.registry import Plugin
from clforget.runner.base_files import as_recorded
from clforget.runner.exportable import check_plugin_outputs, evident_obstacle
from clforget.runner.model_loading import load_source
from clforget.tracking.atomic_io import absolute_if_folder, write_text
from clforget.tracking.checkpoints.store import Checkpoint
from clforget.tracking.mlflow.uploader import MlflowUploader
from clforget.tracking.results import Results, RunResult
from clforget.utils.hashing import digest
from clforget.utils.rng import RngStream


class ExportFolder(type(Path())):  # type: ignore[misc]
    #: Its number in MLflow's registry, if it was registered.
    version: int | None = None


def export(
    results: Results | str | Path,
    *,
    to: str | Path,
    strategy: str | None = None,
    task: str | None = None,
    adapter: bool = False,
    seed: int | None = None,
    order: str | None = None,
    after: str | None = None,
    register: str | None = None,
    model: str | Path | None = None,
    overwrite: bool = False,
    plugins: Iterable[Plugin] = (),
    trust_remote_code: bool = False,
) -> ExportFolder:
    """Write a trained model as a folder that transformers loads without clforget.

    Returns the folder, as a `Path`. With `register`, its `version` is the number that MLflow gave it.

    Args:
        results: what `run` returned, or the folder that it wrote to.
        to: a new or empty folder.
        strategy: needed if several ran.
        task: the task whose head the model gets; by default the last that it learnt.
        adapter: write a PEFT adapter in place of the whole model.
        seed: by default the first.
        order: by default the first that has the task.
        after: take the weights from where this task ended, and not from the last.
        register: also log the whole model to MLflow, as a new version of this name in its registry.
        model: where the base model is, if it has moved.
        overwrite: replace an earlier export in `to`.
        plugins: those that shaped the model, unless they are installed.
        trust_remote_code: let the model run the code that it comes with.
    """
    results, to = results if isinstance(results, Results) else Results.load(results), Path(to)
    run = select_run(results, strategy, task, seed, order)
    if results.source is None:
        raise UserError("this run trained an nn.Module, and only a transformers model can be exported.")
    checkpoint = Checkpoint(results.folder, run.checkpoints[-1]).after(after)
    learnt = run.order[: checkpoint.about()["position"]]
    if (task := task or learnt[-1]) not in learnt:
        raise UserError(f"{task} is learnt only after {after}. Choose a later --after.")
    if adapter and checkpoint.about()["pretraining"]:
        raise UserError(
            "the model was pretrained first, so an adapter would have no base. Export it without --adapter."
        )
    source = dict(results.source)
    if model is not None:
        source |= {"id": absolute_if_folder(model), "revision": None}
    if to.resolve() in (Path(source["id"]).resolve(), Path(results.source["id"]).resolve()):
        raise UserError(
            f"{to} is the model that this run started from, and its checkpoints need it. Choose another --to."
        )
    identity = digest(checkpoint.key, task, adapter)
    destination = Destination(to, identity, overwrite=overwrite)
    with ExitStack() as stack:
        uploader = stack.enter_context(MlflowUploader(results.folder)) if register else None
        stack.enter_context(trusting(trust_remote_code))
        scored = _restored(results, run, checkpoint, task, source, plugins)
        if adapter and _is_adapter(source):
            raise UserError("the base model is an adapter, and PEFT puts none on another. Export it without --adapter.")
        origin = {
            "clforget": __version__,
            "identity": identity,
            "scenario": results.scenario,
            "strategy": run.strategy,
            "seed": run.seed,
            "tasks": learnt,
            "task": task,
            "base": shared_source(results.source, checkpoint.about()["model_fingerprint"]),
        }

        def staged(*, adapter: bool) -> tuple[Path, dict[str, Any]]:
            folder = stack.enter_context(destination.staging())
            with within(f"strategy {run.strategy!r}"), RngStream("exporting").active():
                about, details = save_model(scored, origin, folder, adapter=adapter, trusted=trust_remote_code)
                check_export(scored, about | details, folder)
            write_text(folder / "README.md", model_card(results, run, about | details))
            seal(folder, about)
            return folder, about | details

        stack.enter_context(silenced())
        import_bitsandbytes()  # before PEFT does
        folder, about = staged(adapter=adapter)
        if register:
            packed = stack.enter_context(destination.staging())
            save_for_mlflow(*(staged(adapter=False) if adapter else (folder, about)), packed)
        written = ExportFolder(to)
        with destination.taking(folder):
            if register and uploader:
                uploader.drain()
                details = description(results, about), registry_tags(results, run, about)
                written.version = int(uploader.store.register(results.scenario, run.key, packed, register, *details))
    return written


def _restored(
    results: Results,
    run: RunResult,
    checkpoint: Checkpoint,
    name: str,
    source: dict[str, Any],
    plugins: Iterable[Plugin],
) -> Scored:
    with finding_base(source), as_recorded(results.folder, checkpoint.about(), source):
        base, images = load_source(source), source["modality"] == "image"
        processor = load_processor(source["id"], source["revision"], source["image_size"]) if images else None
    learner = load_learner(base, checkpoint, plugins, run.export_plugins or results.plugin_files)
    task, kept = learner.task_called(name), checkpoint.after(name).about()
    if obstacle := evident_obstacle(learner, task):
        raise UserError(f"strategy {run.strategy!r} cannot be exported: {obstacle}.")
    check_plugin_outputs(learner, checkpoint.about()["outputs"])
    learner.network.compute_in_fp32()
    asking = results.asking.get(name) or kept["asking"]
    return Scored(learner, task, source, processor, asking, kept["transform"])


def _is_adapter(source: dict[str, Any]) -> bool:
    with loading(source["id"]):
        return adapter_at(source["id"], source["revision"]) is not None
