"""The class and the labels that a PEFT adapter was trained with. It seldom says, so its weights are asked."""

from typing import Any

import transformers

from clforget.models.hf.architectures import is_causal, is_seq2seq
from clforget.models.loading.saved_model import Adapter

#: The names of standard classifiers' output layers.
OUTPUT_LAYERS = (
    "classifier.weight",
    "classifier.out_proj.weight",
    "classification_head.out_proj.weight",
    "classifier.1.weight",
    "score.weight",
)
#: PEFT's task types that leave no doubt.
TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
#: The classes that PEFT may name where there is no task type.
NAMED_CLASSES = (
    *TASK_CLASSES.values(),
    *("AutoModel", "AutoModelForMaskedLM", "AutoModelForImageTextToText", "AutoModelForMultipleChoice"),
    *("AutoModelForSequenceClassification", "AutoModelForImageClassification"),
)


def adapted_config(adapter: Adapter, config: Any) -> Any:
    """Change the base model's `config` to that of the model with the adapter."""
    if (count := _outputs(adapter)) is not None:
        config.id2label = dict(enumerate(_labels(adapter, config, count)))
        config.label2id = {label: output for output, label in config.id2label.items()}
    if name := _class_name(trained_class(adapter, config), config):
        config.architectures = [name]
    return config


def trained_class(adapter: Adapter, config: Any) -> Any:
    """One of the `AutoModelFor…` classes."""
    named = (adapter.settings.get("auto_mapping") or {}).get("base_model_class")
    for auto_class in (getattr(transformers, name) for name in NAMED_CLASSES if named):
        if _class_name(auto_class, config) == named:
            return auto_class
    return getattr(transformers, _by_task_and_weights(adapter, config))


def _by_task_and_weights(adapter: Adapter, config: Any) -> str:
    has_head, task = _outputs(adapter) is not None, adapter.settings.get("task_type")
    if not has_head and any("language_model." in name for name in adapter.weights):
        return "AutoModelForImageTextToText"
    if task in TASK_CLASSES:
        return TASK_CLASSES[task]
    images = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    classifier = "AutoModelForImageClassification" if images else "AutoModelForSequenceClassification"
    if has_head:
        return classifier
    if is_seq2seq(config):
        return "AutoModelForSeq2SeqLM"
    bare = transformers.MODEL_MAPPING.get(type(config), None)
    if bare and not any(name.startswith(f"{bare.base_model_prefix}.") for name in adapter.weights):
        return "AutoModel"
    if images or any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
        return classifier
    return "AutoModelForCausalLM" if is_causal(config) else "AutoModelForMaskedLM"


def _class_name(auto_class: Any, config: Any) -> str | None:
    return getattr(auto_class._model_mapping.get(type(config), None), "__name__", None)


def _outputs(adapter: Adapter) -> int | None:
    return next((len(adapter.weights[name]) for name in OUTPUT_LAYERS if name in adapter.weights), None)


def _labels(adapter: Adapter, config: Any, count: int) -> list[str]:
    """An adapter has no place for its labels' names, though our exports and some others keep them beside it."""
    names = {int(output): label for output, label in adapter.location.json("config.json").get("id2label", {}).items()}
    labels = adapter.location.json("clforget.json").get("labels") or [
        label for _, label in sorted((names or config.id2label).items())
    ]
    return labels if len(labels) == count else [f"LABEL_{output}" for output in range(count)]
