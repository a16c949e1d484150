"""An export as a version of a model in MLflow's registry."""

import shutil
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers

from clforget.commands.export.usage_code import serving_code
from clforget.errors import UserError
from clforget.models.loading.hub_files import from_pretrained

#: MLflow keeps a transformers model as a pipeline.
PIPELINES = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForImageClassification": "image-classification",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModel": "zero-shot-image-classification",
}
READERS = {
    "tokenizer": ("tokenizer_config.json", transformers.AutoTokenizer),
    "image_processor": ("preprocessor_config.json", transformers.AutoImageProcessor),
}


def save_for_mlflow(whole: Path, about: Mapping[str, Any], folder: Path) -> None:
    """Make `folder` an MLflow model of the export in `whole`. Its `predict` runs the card's code.

    A pipeline would neither cut texts, nor read images, nor write prompts as scoring did.
    """
    import mlflow.transformers  # slow, and seldom needed
    from huggingface_hub import ModelCard

    if about["auto_class"] not in PIPELINES:
        raise UserError("transformers has no pipeline for an encoder-decoder, so MLflow cannot keep it.")
    model = from_pretrained(getattr(transformers, about["auto_class"]), str(whole), use_kernels=False)
    model.name_or_path = ""  # MLflow would record it
    readers = {
        name: from_pretrained(reader, str(whole)) for name, (file, reader) in READERS.items() if (whole / file).exists()
    }
    libraries = ("torch", "torchvision", "transformers", "pillow")
    mlflow.transformers.save_model(
        {"model": model, **readers},
        str(folder),
        task=PIPELINES[about["auto_class"]],
        model_card=ModelCard.load(whole / "README.md"),
        pip_requirements=[f"{library}=={version(library)}" for library in libraries],
    )
    # The pipeline has put defaults of its own into the configurations.
    shutil.copytree(whole, folder / "model", ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    module = f"served_{uuid.uuid4().hex}"  # Python keeps one module of each name
    (folder / "code").mkdir()
    (folder / "code" / f"{module}.py").write_text(serving_code(about, "../model"), encoding="utf-8")
    saved = mlflow.models.Model.load(str(folder))
    saved.signature = None  # the pipeline's would drop the second text of a pair, and the fields of a prompt
    mlflow.pyfunc.add_to_model(saved, module, code="code", conda_env="conda.yaml", python_env="python_env.yaml")
    saved.save(str(folder / "MLmodel"))
