"""`clforget export`."""

import copy
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from clforget import __version__
from clforget.errors import UserError, within
from clforget.exporting.adapters import save_adapter
from clforget.exporting.assembly import assemble, fit_positions, padded
from clforget.exporting.card import model_card
from clforget.exporting.folding import folded_backbone
from clforget.exporting.registering import PIPELINES, register_model
from clforget.exporting.selection import load_learner, select_run
from clforget.models.causal import CausalModel
from clforget.models.fetching import silenced, trusting
from clforget.models.generative import GenerativeModel
from clforget.models.image import load_processor
from clforget.models.pretrained import Pretrained
from clforget.models.tokens import TokenModel
from clforget.registry import Plugin
from clforget.seeding import Stream
from clforget.tasks.prompt import Prompt
from clforget.tasks.task import Task
from clforget.tracking.checkpoints import Checkpoint
from clforget.tracking.files import absolute_if_folder, made, read_json, write_json, write_text
from clforget.tracking.results import Results

FORMAT = 1
ABOUT = "clforget.json"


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
) -> Path:
    """Write a trained model as a folder that transformers loads without clforget. Returns the folder.

    Args:
        results: what `run` returned, or the folder that it wrote to.
        to: a new or empty folder, or an earlier export, which is replaced.
        strategy: needed if several ran.
        task: the task whose head the model gets; by default the last that it learnt.
        adapter: write a PEFT adapter in place of the whole model.
        seed: by default the first.
        order: by default the first that has the task.
        after: take the weights from where this task ended, and not from the last.
        register: also log the whole model to MLflow, as a new version of this name in its registry.
        model: where the model as it came is, if it has moved.
        plugins: those that shaped the model, unless they are installed or their files are where they were.
        trust_remote_code: let the model run the code that it comes with.
    """
    results, to = results if isinstance(results, Results) else Results.load(results), Path(to)
    run = select_run(results, strategy, task, seed, order)
    if results.source is None:
        raise UserError("this run trained an nn.Module, and only a transformers model can be exported.")
    replaced = _earlier_export(to)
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
    with trusting(trust_remote_code):
        learner = load_learner(results, checkpoint, source, plugins)
        pretrained, chosen = learner.network.pretrained, learner.run.tasks[learnt.index(task)]
        readers = _readers(pretrained, chosen, source)
    asking = _asking(pretrained, chosen, results.asking.get(task) or checkpoint.after(task).about()["asking"])
    staging = tempfile.TemporaryDirectory(dir=made(to.resolve().parent), prefix=".export-")
    with staging as name, within(f"strategy {run.strategy!r}"), silenced(), Stream("exporting").active():
        folder, backbone = Path(name), folded_backbone(learner, chosen)
        with learner.scoring(chosen) as network:
            head = network.head(chosen.head)
            tuned = assemble(pretrained, backbone, head)
            base = assemble(pretrained, copy.deepcopy(pretrained.backbone).float(), head) if adapter else None
        if register and tuned.auto_class not in PIPELINES:
            raise UserError("transformers has no pipeline for an encoder-decoder, so MLflow cannot serve it.")
        if base:
            save_adapter(base, tuned, folder, source)
        resized = bool(source["image_size"]) and fit_positions(tuned.model, source["image_size"])
        if asking["generation"]:
            tuned.model.generation_config = transformers.GenerationConfig(**asking["generation"])
        for part in [*readers.values(), *([] if adapter else [tuned.model])]:
            part.save_pretrained(folder)
        about = {
            "clforget": __version__,
            "scenario": results.scenario,
            "strategy": run.strategy,
            "seed": run.seed,
            "tasks": learnt,
            "task": task,
            "base": source,
            "adapter": adapter,
            "auto_class": tuned.auto_class,
            "labels": list(head.labels if head else chosen.labels),
            "class_prompts": list(chosen.class_prompts),
            "interpolates": adapter and resized,
            "pad_token_id": tuned.model.config.pad_token_id if head and isinstance(pretrained, CausalModel) else None,
            **asking,
        }
        write_text(folder / "README.md", model_card(results, run, about))
        write_json(folder / ABOUT, FORMAT, {**about, "files": sorted(file.name for file in folder.iterdir())}, indent=1)
        made(to)
        for file in replaced:
            file.unlink()
        for file in folder.iterdir():
            file.replace(to / file.name)
    if register:
        with silenced():
            register_model(register, tuned, readers, results, run, to / "README.md")
    return to


def _earlier_export(folder: Path) -> list[Path]:
    """Its files. Nothing else is ever overwritten."""
    if not folder.exists():
        return []
    if not folder.is_dir() or (any(folder.iterdir()) and not (folder / ABOUT).exists()):
        raise UserError(f"{folder} is neither an empty folder nor an earlier export. Choose another --to.")
    ours = read_json(folder / ABOUT, FORMAT)["files"] if (folder / ABOUT).exists() else []
    return [file for file in folder.iterdir() if file.name in ours and file.is_file()]


def _readers(pretrained: Pretrained, task: Task, source: dict[str, Any]) -> dict[str, Any]:
    """The tokenizer and the image processor, set as they were in training."""
    readers = {}
    if pretrained.tokenizer is not None:
        readers["tokenizer"] = tokenizer = padded(pretrained.tokenizer)
        if source["modality"] == "text" and not task.kind.own_head(task.name):
            assert isinstance(pretrained, TokenModel)
            tokenizer.model_max_length, tokenizer.padding_side = pretrained.token_limit(task), "right"
        elif isinstance(pretrained, CausalModel) and task.kind.prompted:
            tokenizer.padding_side = "left"
        # A tokenizer saves what it was made with.
        tokenizer.init_kwargs |= {name: getattr(tokenizer, name) for name in ("model_max_length", "padding_side")}
    if source["modality"] == "image":
        readers["image_processor"] = load_processor(source["id"], source["revision"], source["image_size"])
    return readers


def _asking(pretrained: Pretrained, task: Task, kept: dict[str, Any] | None) -> dict[str, Any]:
    """The prompt as the model was given it, and the decoding that was scored."""
    asking: dict[str, Any] = dict.fromkeys(["prompt", "add_special_tokens", "generation", "stop"])
    if kept is None or not isinstance(pretrained, GenerativeModel):
        return asking
    asking["prompt"], asking["add_special_tokens"] = pretrained.asked(task, Prompt.from_json(kept["prompt"]))
    if decoding := kept["decoding"]:
        ends: Any = pretrained.backbone.generation_config
        settings = {
            **{name: getattr(ends, name) for name in ("eos_token_id", "pad_token_id", "decoder_start_token_id")},
            "do_sample": False,
            "max_new_tokens": decoding["max_new_tokens"],
            "num_beams": decoding["beams"],
            "length_penalty": decoding["length_penalty"] if decoding["beams"] > 1 else None,
            "no_repeat_ngram_size": decoding["no_repeat_ngram"] or None,
        }
        asking["generation"] = {name: value for name, value in settings.items() if value is not None}
        asking["stop"] = decoding["stop"]
    return asking
