"""An export as a version of a model in MLflow's registry."""

import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from clforget.exporting.assembly import Assembled
from clforget.tracking.courier import Courier
from clforget.tracking.results import Results, RunResult

#: MLflow serves a transformers model through a pipeline.
PIPELINES = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForImageClassification": "image-classification",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModel": "zero-shot-image-classification",
}


def register_model(
    name: str, exported: Assembled, readers: Mapping[str, Any], results: Results, run: RunResult, card: Path
) -> None:
    import mlflow.transformers  # slow, and seldom needed
    from huggingface_hub import ModelCard

    with Courier(results.folder) as courier, tempfile.TemporaryDirectory() as folder:
        mlflow.transformers.save_model(
            {"model": exported.model, **readers},
            str(Path(folder, "model")),
            task=PIPELINES[exported.auto_class],
            model_card=ModelCard.load(card),
            pip_requirements=[f"{library}=={version(library)}" for library in ("torch", "torchvision", "transformers")],
        )
        courier.drain()
        courier.store.register(results.scenario, run.key, Path(folder, "model"), name)
