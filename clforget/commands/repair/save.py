"""The repaired model, as a folder that plain transformers loads."""

import copy
from collections.abc import Sequence
from pathlib import Path

from clforget.commands.export.hf_model import assemble, fit_positions
from clforget.commands.export.save import remove_paths
from clforget.integrations.external_models.evaluator import Evaluation
from clforget.models.hf.vision import load_processor, shapes_made
from clforget.models.loading.hub_files import silenced
from clforget.models.network import Network
from clforget.tasks.task import SHARED_HEAD, Task


def save(network: Network, tasks: Sequence[Task], evaluation: Evaluation, folder: Path) -> str:
    """With the tuned model's own tokenizer, labels and settings for generating. Returns the class that loads it."""
    tuned, processor = network.pretrained, None
    task = next((task for task in tasks if not task.uses_pretrained_head), None)
    head = network.head(SHARED_HEAD) if task else None
    padding_id = getattr(network.backbone.config, "pad_token_id", None)
    saved = assemble(tuned, network.backbone, task or tasks[0], head, head.labels if head else [], padding_id)
    if head is None and getattr(tuned, "base_generation_config", None):
        saved.model.generation_config = copy.deepcopy(vars(tuned)["base_generation_config"])
    if evaluation.config.modality == "image":
        place = evaluation.processor_of(tuned.name)
        processor = load_processor(place.id, place.revision, place.image_size)
        fit_positions(saved.model, shapes_made(processor), in_weights=True)
    with silenced():
        saved.save(folder)
        for part in filter(None, [tuned.tokenizer, processor]):
            part.save_pretrained(folder)
    remove_paths(folder)
    return saved.auto_class
