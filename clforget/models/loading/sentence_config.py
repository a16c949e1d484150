"""What a sentence-transformers model does around its transformer, as the files beside its weights say."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from clforget.errors import UserError
from clforget.models.loading.saved_model import Location

MODULES, SETTINGS, TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
#: Beside the last dense layer of a classifier that clforget exported.
LABELS = "labels.json"
#: Each way of pooling, and its flag in the files that every release of the library reads.
FLAGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "lasttoken": "pooling_mode_lasttoken"}
ACTIVATIONS = {layer.__name__: layer for layer in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU)}
#: For each role of a text, the names under which the library looks for its prompt.
PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"], "any": []}


@dataclass(frozen=True)
class SentenceConfig:
    pooling: str
    #: Each is a linear layer and its activation. They follow the pooling, and never train.
    dense: nn.Sequential = field(default_factory=nn.Sequential)
    normalizes: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    #: If it is a classifier: the labels, and the layer that gives their logits.
    labels: Sequence[str] = ()
    classifier: nn.Linear | None = None

    def prompt_for(self, role: str) -> str:
        names = [*PROMPT_NAMES[role], self.default_prompt_name or ""]
        return next((self.prompts[name] for name in names if name in self.prompts), "")

    def project(self, pooled: Tensor) -> Tensor:
        return self.dense.to(pooled.device)(pooled)


def read_sentence_config(location: Location) -> SentenceConfig | None:
    """None unless the model was saved by sentence-transformers."""
    listed: Any = location.json(MODULES)
    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
    if not modules:
        return None
    names = [name for name, _ in modules]
    normalizes = names[-1] == "Normalize"
    if names[:2] != ["Transformer", "Pooling"] or set(names[2 : len(names) - normalizes]) - {"Dense"}:
        raise UserError(f"{location.id} is made of {', '.join(names)}. Only Pooling, Dense and Normalize can be run.")
    transformer = location.json(TRANSFORMER)
    if "message" in transformer.get("modality_config", ()):
        raise UserError(f"{location.id} embeds a text through its chat template, and only plain text can be run.")
    pooling, settings = location.json(f"{modules[1][1]}/config.json"), location.json(SETTINGS)
    modes = pooling.get("pooling_mode") or [key for key, on in pooling.items() if key.startswith("pooling_mode") and on]
    modes = [modes] if isinstance(modes, str) else modes
    if not (mode := next((mode for mode, flag in FLAGS.items() if modes in ([mode], [flag])), None)):
        raise UserError(f"{location.id} pools by {' and '.join(modes)}. Only {', '.join(FLAGS)} can be run.")
    dense = [_dense(location, path) for name, path in modules if name == "Dense"]
    labels = location.json(f"{modules[-1][1]}/{LABELS}").get("labels", ())
    classifier: Any = dense.pop()[0] if labels else None
    return SentenceConfig(
        mode,
        nn.Sequential(*dense).requires_grad_(False),
        normalizes,
        transformer.get("max_seq_length"),
        transformer.get("do_lower_case", False),
        settings.get("prompts") or {},
        settings.get("default_prompt_name"),
        pooling.get("include_prompt", True),
        labels,
        classifier,
    )


def write_sentence_config(config: SentenceConfig, hidden_size: int, folder: Path) -> None:
    modules = [("Transformer", "")]

    def write(name: str, content: Any) -> None:
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def add(name: str, settings: Mapping[str, Any] | None = None) -> str:
        modules.append((name, path := f"{len(modules)}_{name}"))
        if settings:
            (folder / path).mkdir()
            write(f"{path}/config.json", settings)
        return path

    flags = {flag: mode == config.pooling for mode, flag in FLAGS.items()}
    add("Pooling", {"word_embedding_dimension": hidden_size, **flags, "include_prompt": config.pools_prompt})
    layers: list[Any] = [*config.dense, *([(config.classifier, nn.Identity())] if config.classifier else [])]
    for linear, activation in layers:
        shape = {
            "in_features": linear.in_features,
            "out_features": linear.out_features,
            "bias": linear.bias is not None,
        }
        path = add(
            "Dense", shape | {"activation_function": f"{type(activation).__module__}.{type(activation).__name__}"}
        )
        save_file(linear.state_dict(prefix="linear."), folder / path / "model.safetensors")
    if config.classifier:
        write(f"{path}/{LABELS}", {"labels": list(config.labels)})
    elif config.normalizes:
        add("Normalize")
    listed = enumerate(modules)
    write(
        MODULES,
        [{"idx": n, "name": str(n), "path": p, "type": f"sentence_transformers.models.{m}"} for n, (m, p) in listed],
    )
    write(TRANSFORMER, {"max_seq_length": config.max_length, "do_lower_case": config.lower_case})
    prompts = {"prompts": dict(config.prompts), "default_prompt_name": config.default_prompt_name}
    write(SETTINGS, prompts | {"similarity_fn_name": "cosine"})


def _dense(location: Location, path: str) -> nn.Sequential:
    from transformers.modeling_utils import load_state_dict

    settings = location.json(f"{path}/config.json")
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    file = location.file(f"{path}/model.safetensors", f"{path}/pytorch_model.bin")
    if activation not in ACTIVATIONS or file is None:
        raise UserError(
            f"{location.id}: {path} needs its weights, and one of the activations {', '.join(ACTIVATIONS)}."
        )
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True), device="meta")
    weights = {name.removeprefix("linear."): weight.float() for name, weight in load_state_dict(str(file)).items()}
    linear.load_state_dict(weights, assign=True)
    return nn.Sequential(linear, ACTIVATIONS[activation]())
