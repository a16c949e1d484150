"""An export as a version of a model in MLflow's registry."""

import shutil
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers

from clforget.commands.export.hf_model import SENTENCE_TRANSFORMER
from clforget.commands.export.usage_code import serving_code
from clforget.errors import UserError
from clforget.models.loading.hub_files import from_pretrained

#: MLflow keeps a transformers model as a pipeline.
PIPELINES = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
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
    import mlflow  # slow, and seldom needed

    libraries = ["torch", "torchvision", "transformers", "pillow"]
    if about["auto_class"] == SENTENCE_TRANSFORMER:
        inner = _save_sentence_encoder(whole, folder, _pinned([*libraries, "sentence-transformers"]))
    else:
        inner = _save_pipeline(whole, about["auto_class"], folder, _pinned(libraries))
    # The libraries have put defaults of their own into the configurations.
    shutil.copytree(whole, folder / inner, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    module = f"served_{uuid.uuid4().hex}"  # Python keeps one module of each name
    (folder / "code").mkdir()
    (folder / "code" / f"{module}.py").write_text(serving_code(about, f"../{inner}"), encoding="utf-8")
    saved = mlflow.models.Model.load(str(folder))
    saved.signature = None  # the pipeline's would drop the second text of a pair, and the fields of a prompt
    mlflow.pyfunc.add_to_model(saved, module, code="code", conda_env="conda.yaml", python_env="python_env.yaml")
    saved.save(str(folder / "MLmodel"))


def _pinned(libraries: list[str]) -> list[str]:
    return [f"{library}=={version(library)}" for library in libraries]


def _save_pipeline(whole: Path, auto_class: str, folder: Path, requirements: list[str]) -> str:
    """Returns the subfolder in which MLflow keeps the model."""
    import mlflow.transformers
    from huggingface_hub import ModelCard

    if auto_class not in PIPELINES:
        raise UserError("transformers has no pipeline for an encoder-decoder, so MLflow cannot keep it.")
    model = from_pretrained(getattr(transformers, auto_class), str(whole), use_kernels=False)
    model.name_or_path = ""  # MLflow would record it
    readers = {
        name: from_pretrained(reader, str(whole)) for name, (file, reader) in READERS.items() if (whole / file).exists()
    }
    mlflow.transformers.save_model(
        {"model": model, **readers},
        str(folder),
        task=PIPELINES[auto_class],
        model_card=ModelCard.load(whole / "README.md"),
        pip_requirements=requirements,
    )
    return "model"


def _save_sentence_encoder(whole: Path, folder: Path, requirements: list[str]) -> str:
    import mlflow.sentence_transformers as flavor
    from sentence_transformers import SentenceTransformer

    model: Any = SentenceTransformer(str(whole), device="cpu")
    model[0].auto_model.config.name_or_path = model.tokenizer.name_or_path = ""
    flavor.save_model(model, str(folder), pip_requirements=requirements)
    return flavor.SENTENCE_TRANSFORMERS_DATA_PATH
