"""Running the card's code on the files that are about to be exported, against scoring, from the same raw inputs."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clforget.commands.export.generation_config import decoding_of, prompt_of, saying
from clforget.commands.export.save import Scored
from clforget.commands.export.usage_code import definitions
from clforget.data.image_transforms import parse_transform
from clforget.data.images import as_rgb
from clforget.data.queries import Query
from clforget.data.templates import Template
from clforget.errors import UserError, cause_of
from clforget.evaluation import inference
from clforget.evaluation.predictor import Predictor
from clforget.kinds import TextEmbedding
from clforget.runner.merged_backbone import agree
from clforget.tasks.prompt import ASSISTANT, USER, Prompt, Turn
from clforget.tasks.task import Example
from clforget.utils.logs import errors_only

#: Past this limit, no text is made that is too long. Up to it, such a text is tokenised and not run.
LONGEST_TEXT = 2**17
LONGEST_RUN = 1024
NEW_TOKENS = 4
ORIENTATION = 0x0112


class _Differs(Exception):
    pass


def check_export(scored: Scored, about: Mapping[str, Any], folder: Path) -> None:
    names: dict[str, Any] = {}
    try:
        # They would warn of the texts that are made too long, and of a default prompt.
        with torch.no_grad(), errors_only("clforget.models"), errors_only("sentence_transformers"):
            exec(definitions(about, str(folder), scored.source["id"]), names)
            _Trial(scored, about, SimpleNamespace(**names)).run()
    except Exception as error:
        fault = str(error) if isinstance(error, _Differs) else f"it fails ({cause_of(error)})"
        remedy = " Export it without --adapter." * about["adapter"]
        raise UserError(
            f"nothing was exported, since in plain transformers it is not the model that was scored: {fault}.{remedy}"
        ) from error
    finally:
        names.clear()  # its functions and their globals would keep the model in memory


class _Trial:
    def __init__(self, scored: Scored, about: Mapping[str, Any], card: Any) -> None:
        self._scored, self._about, self._card = scored, about, card
        self._learner, self._task = scored.learner, scored.task
        self._model: Any = scored.learner.network.pretrained

    def run(self) -> None:
        if self._scored.processor is not None:
            return self._images()
        words, limit = _words(self._model.tokenizer), self._about["limit"]
        lengths = [2, 5, *([limit + 8] if limit <= LONGEST_TEXT else [])]
        texts = [" ".join(islice(cycle(words), length, 2 * length)) for length in lengths]
        if self._about["asking"]:
            return self._prompts(texts, words)
        trials = {"language": self._language, "tokens": self._tokens, "sentences": self._sentences}
        return trials.get(self._about["card"], self._texts)(texts)

    def _tokens(self, texts: list[str]) -> None:
        for text in texts[:2]:
            words = [*text.split(), "unheard-of"]
            (example,) = self._examples([" ".join(words)], ("O",) * len(words))
            (scored,) = inference.token_outputs(self._learner, self._task, [example])
            self._same_outputs("a text", scored, self._card.logits(words)[0])

    def _sentences(self, texts: list[str]) -> None:
        """A text that is too long is only run if that takes little time."""
        model, texts = self._card.model, texts[: 2 + (self._about["limit"] <= LONGEST_RUN)]
        if not isinstance(self._task.kind, TextEmbedding):
            found = model.encode(texts, convert_to_tensor=True)
            self._same_outputs("a text", self._logits(self._examples(texts)), found)
            return self._same_answer(self._card.logits(texts[0]), self._card.answer(texts[0]))
        examples = self._examples([Query.of(text, text) for text in texts])
        scored = Predictor(self._learner, self._task, examples).embeddings(2).unbind(1)
        for own, encode in zip(scored, (model.encode_query, model.encode_document), strict=True):
            self._same_outputs("a text", own, encode(texts, convert_to_tensor=True, normalize_embeddings=True))
        return None

    def _images(self) -> None:
        files, pixels = _image_files(), []
        for file in files:
            image = as_rgb(Image.open(io.BytesIO(file)), self._about["white_levels"])
            for step in parse_transform(self._scored.transform):
                image = step(image)
            image = image.convert(self._about["image_mode"] or "RGB")
            pixels.append(self._scored.processor(image, return_tensors="pt")["pixel_values"][0])
        for file, own in zip(files, pixels, strict=True):
            scored, found = self._logits(self._examples([own]))[0], self._card.logits(io.BytesIO(file))
            if self._task.class_prompts:  # SigLIP adds one number to all
                scored, found = scored - scored.mean(), found - found.mean()
            self._same_outputs("an image", scored, found)
            self._same_answer(self._card.logits(io.BytesIO(file)), self._card.answer(io.BytesIO(file)))

    def _texts(self, texts: list[str]) -> None:
        card, tokenizer = self._card, self._model.tokenizer
        ended = texts[0] + (tokenizer.eos_token or "")
        short = [(texts[0],), (texts[1],), (texts[0], texts[1])]
        if self._about["pad_token_id"] != tokenizer.eos_token_id:
            short.append((ended,))
        for row in [*short, *((text, *pair) for text in texts[2:] for pair in ((), (texts[1],)))]:
            (example,) = self._examples([row if len(row) > 1 else row[0]])
            (sequence,) = example.input.sequences
            self._same_tokens(sequence.source if len(sequence.source) else sequence.ids, card.prepare(*row))
            if row in short:
                self._same_outputs("a text", self._logits([example])[0], card.logits(*row))
                self._same_answer(card.logits(*row), card.answer(*row))
        if card.model.config.get_text_config().pad_token_id is not None and self._model.pads:
            batch = card.tokenizer(texts[:2], padding=True, truncation=True, return_tensors="pt")
            self._same_outputs("a padded batch", self._logits(self._examples(texts[:2])), card.model(**batch).logits)

    def _language(self, texts: list[str]) -> None:
        for number, (text, example) in enumerate(zip(texts, self._examples(texts), strict=True)):
            (sequence,) = example.input.sequences
            if self._about["auto_class"] == "AutoModelForMaskedLM":
                ids = sequence.ids.copy()
                ids[sequence.reads] = sequence.targets
            else:
                ids = np.r_[sequence.ids[0], sequence.targets]
            self._same_tokens(ids, self._card.prepare(text))
            if number < 2:
                self._same_token_logits(example)

    def _prompts(self, texts: list[str], words: list[str]) -> None:
        blank, asking, card = prompt_of(self._scored.asking), self._about["asking"], self._card
        ranks = self._about["card"] == "choices"
        choices = (words[0], " ".join(words[1:3])) if ranks else ()
        target = words[0] if ranks else (words[0],)
        asked: list[tuple[Any, Prompt]] = []
        for text in texts:
            row = dict.fromkeys(asking["fields"], text)
            filled = Template.parse(asking["template"]).fill(row) if blank.templated else "\n".join(row.values())
            asked.append((row, replace(saying(blank, filled), choices=choices)))
        turns = (Turn(USER, texts[0]), Turn(ASSISTANT, words[0]), Turn(USER, texts[1]))
        conversation = Prompt((*blank.turns[:-1], *turns), choices)
        if asking["messages"] or asking["dialogue"]:
            with suppress(UserError):  # not every template takes a second question
                self._examples([conversation], target)
                asked.insert(0, ([turn.message for turn in turns], conversation))
        for number, (row, prompt) in enumerate(asked):
            (example,) = self._examples([prompt], target)
            is_short = len(texts) < 3 or number < len(asked) - 1
            if ranks:
                if is_short:
                    self._same_outputs("choices", self._logits([example])[0], card.logits(row, choices))
                continue
            if is_short:
                self._same_token_logits(example)
            # Where a prompt is cut to leave room for its reference, nothing without the reference can follow.
            if asking["prompt_limit"] or not self._model.was_truncated(example):
                self._same_tokens(example.input.prompt, card.prepare(row))
                if is_short:
                    self._same_reply(example, row)

    def _same_reply(self, example: Example, row: Any) -> None:
        """On the exported weights, so that rounding tips no choice between two tokens."""
        most = min(NEW_TOKENS, self._model.room_to_write(example.input))
        decoding = replace(decoding_of(self._scored.asking), max_new_tokens=most)
        hf_model = self._card.base if self._about["adapter"] else self._card.model
        exported, hf_model.generation_config = hf_model.generation_config, self._model.backbone.generation_config
        (scored,) = self._model.generate(hf_model, [example.input], decoding)
        hf_model.generation_config = exported
        if scored != self._card.answer(row, max_new_tokens=most):
            raise _Differs("it decodes another reply")

    def _same_token_logits(self, example: Example) -> None:
        (sequence,) = example.input.sequences
        ids, source = (torch.tensor(part, dtype=torch.long)[None] for part in (sequence.ids, sequence.source))
        inputs = {"input_ids": source, "decoder_input_ids": ids} if source.numel() else {"input_ids": ids}
        with self._learner.scoring(self._task) as network:
            scored = network(network.collate([example])).logits[: len(sequence.reads)]
        self._same_outputs("a text", scored, self._card.model(**inputs).logits[0, sequence.reads.tolist()])

    def _same_answer(self, logits: Tensor, found: Any) -> None:
        if self._about["answer_code"]:
            (scored,) = self._task.kind.predict(logits[None], self._about["labels"])
            if json.dumps(scored) != json.dumps(found):
                raise _Differs(f"the kind's answer_code gives {found!r:.80}, where its predict gives {scored!r:.80}")

    def _same_tokens(self, scored: np.ndarray, found: Mapping[str, Tensor]) -> None:
        if scored.tolist() != found["input_ids"][0].tolist():
            raise _Differs("a text becomes other tokens")

    def _same_outputs(self, what: str, scored: Tensor, found: Tensor) -> None:
        if not agree(self._learner.network, scored, found):
            raise _Differs(f"it gives other outputs for {what}")

    def _examples(self, inputs: Sequence[Any], target: Any = None) -> list[Example]:
        targets = [target or next(iter(self._task.labels), 0.0)] * len(inputs)
        encoded = self._task.kind.encode(self._model, self._task, inputs, targets)
        return self._task.examples(encoded, targets, [""] * len(inputs))

    def _logits(self, examples: Sequence[Example]) -> Tensor:
        return inference.logits(self._learner, self._task, examples)


def _words(tokenizer: Any) -> list[str]:
    """Of its own vocabulary, since to some tokenizers all others are one unknown token."""
    decoded = (tokenizer.decode([number], skip_special_tokens=True).strip() for number in range(len(tokenizer)))
    return list(islice(filter(str.isalnum, decoded), 12))


def _image_files() -> list[bytes]:
    """An oblong photo that is stored on its side, one that is partly transparent, and a scan of 16 bits."""
    random, turned, files = np.random.default_rng(0), Image.Exif(), []
    turned[ORIENTATION] = 6
    for shape, dtype in (((40, 56, 3), np.uint8), ((48, 48, 4), np.uint8), ((64, 48), np.uint16)):
        image, file = Image.fromarray(random.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)), io.BytesIO()
        image.save(file, "PNG", exif=turned)
        files.append(file.getvalue())
    return files
