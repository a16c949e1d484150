"""Dual encoders, such as CLIP and SigLIP, which classify an image by comparing it with a prompt for each label."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import normalize

from clforget.models.base import BackboneOutput, Pretrained
from clforget.models.head import Head
from clforget.models.hf.architectures import DUAL_FAMILIES
from clforget.models.hf.classifier import fingerprint_of, fresh_linear, head_of, load_hf_model
from clforget.models.hf.vision import check_fits, stacked
from clforget.models.loading.hub_files import from_pretrained, loading
from clforget.models.text.base import load_tokenizer
from clforget.tasks.task import Task
from clforget.utils.device import autocast_type


class Prompted(NamedTuple):
    pixels: Tensor
    #: Its task's head, with the tokens of the labels' prompts. Empty where the task has a head of its own.
    prompts: dict[str, Tensor]


class _WithPrompts(Sequence[Prompted]):
    def __init__(self, images: Sequence[Tensor], prompts: dict[str, Tensor]) -> None:
        self._images, self._prompts = images, prompts

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: Any) -> Any:
        return Prompted(self._images[index], self._prompts)


class DualEncoder(Pretrained):
    kind = "dual-encoder"
    head_paths = ("visual_projection", "text_projection", "vision_model.head", "text_model.head")

    def __init__(self, hf_model: Any, tokenizer: Any) -> None:
        self._config = config = hf_model.config
        self.name = config.name_or_path or config.model_type
        self.backbone = hf_model.eval()
        self.fingerprint = fingerprint_of(hf_model)
        self.representation_size = config.vision_config.hidden_size
        self._family = DUAL_FAMILIES[config.model_type]
        self.tokenizer = tokenizer

    @classmethod
    def load(cls, model_id: str, revision: str | None = None, dtype: str = "float32", tokenizer: Any = None) -> Self:
        with loading(model_id):
            config = from_pretrained(transformers.AutoConfig, model_id, revision)
            hf_model, missing = load_hf_model(transformers.AutoModel, model_id, config, revision, dtype)
            model = cls(hf_model, tokenizer or load_tokenizer(model_id, revision))
            model.missing = missing
            if any(name.endswith("ForImageClassification") for name in config.architectures or []):
                classifier, _ = load_hf_model(
                    transformers.AutoModelForImageClassification, model_id, config, revision, dtype
                )
                model.pretrained_head = head_of(config, nn.Identity(), classifier.classifier.float())
            return model

    def encode(self, task: Task, inputs: Sequence[Any]) -> Sequence[Prompted]:
        check_fits(self.name, self._config.vision_config, inputs[0])
        return _WithPrompts(inputs, {})

    def encode_with_class_prompts(self, task: Task, images: Sequence[Any]) -> Sequence[Prompted]:
        check_fits(self.name, self._config.vision_config, images[0])
        self.check_has_head(task)
        assert task.head is not None
        longest = self._config.text_config.max_position_embeddings
        ids = self.tokenizer(
            list(task.class_prompts), padding=self._family.padding, truncation=True, max_length=longest
        )["input_ids"]
        return _WithPrompts(images, {task.head: torch.tensor(ids)})

    def with_pixels(self, encoded: Prompted, change: Callable[[Tensor], Tensor]) -> Prompted:
        return encoded._replace(pixels=change(encoded.pixels))

    def stored_input(self, encoded: Prompted) -> dict[str, Any]:
        return encoded._asdict()

    def restored_input(self, stored: dict[str, Any]) -> Prompted:
        return Prompted(**stored)

    def collate(self, inputs: Sequence[Prompted], *, pack: bool, few_shapes: bool) -> dict[str, Tensor]:
        return {
            "pixel_values": stacked([pixels for pixels, _ in inputs]),
            "prompted": torch.tensor([bool(prompts) for _, prompts in inputs]),
            **{head: ids for _, prompts in inputs for head, ids in prompts.items()},
        }

    def run_backbone(self, backbone: Any, inputs: dict[str, Tensor], heads: Sequence[str] = ()) -> BackboneOutput:
        pixels, native = inputs["pixel_values"], self._config.vision_config.image_size
        seen = backbone.vision_model(pixels, interpolate_pos_encoding=pixels.shape[-2:] != (native, native))
        # The standard classifier reads the mean patch, where prompts are compared with the pooled image.
        patches = seen.last_hidden_state[:, self._family.first_patch :].mean(1)
        representation = seen.pooler_output.where(inputs["prompted"][:, None], patches)
        images = getattr(backbone, "visual_projection", nn.Identity())(seen.pooler_output)
        logits = {}
        for head in heads:
            # No mask: SigLIP was trained without one, and CLIP reads a token that precedes the padding.
            labels = backbone.get_text_features(input_ids=inputs[head], return_dict=True).pooler_output
            with torch.autocast(
                autocast_type(pixels.device), enabled=False
            ):  # the scale, about 100, magnifies rounding
                cosines = normalize(images.float()) @ normalize(labels.float()).T
                logits[head] = backbone.logit_scale.float().exp() * cosines
        return BackboneOutput(representation, logits)

    def new_head(self) -> Head:
        return Head(nn.Identity())

    def new_outputs(self, labels: Sequence[str]) -> nn.Module:
        return fresh_linear(self.representation_size, len(labels), self._config.vision_config)
