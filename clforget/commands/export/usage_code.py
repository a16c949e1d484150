"""The code that uses an export. The card shows it, the registry serves it, and the export is checked by running it."""

import inspect
import re
import textwrap
from collections.abc import Mapping
from itertools import count
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from clforget.commands.export.generation_config import MARK
from clforget.data.image_transforms import ImageTransform, parse_transform
from clforget.data.images import as_rgb

#: In an adapter's folder. Under its usual name, transformers would look for a whole model there.
BASE_CONFIG = "base_config.json"


def literal(value: Any) -> str:
    """A user's text stays text, in Python and in Markdown's fence."""
    return repr(value).replace("`", r"\x60")


def around_text(value: Any) -> str:
    """A literal, with the variable `text` in the place of the mark."""
    if isinstance(value, list):
        return f"[{', '.join(map(around_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {around_text(item)}" for key, item in value.items()) + "}"
    before, mark, after = value.rpartition(MARK)
    return " + ".join(filter(None, [before and literal(before), mark and "text", after and literal(after)])) or '""'


_CODE = Environment(
    loader=PackageLoader("clforget", "templates"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_CODE.filters |= {"literal": literal, "around_text": around_text}


def card_code(about: Mapping[str, Any]) -> str:
    """`about` is the content of `clforget.json`, with the details from `save_model`."""
    base = about["base"]
    beside = f"folder + {literal('/../' + base['id'].removeprefix('./'))}"
    names = _names(about, '"."', beside if base["local"] else literal(base["id"]))
    return f"{_CODE.get_template(names['template']).render(names)}\n\nprint(answer({_example(about)}))\n"


def definitions(about: Mapping[str, Any], folder: str, base_model: str) -> str:
    """The card's code for the export and the base model in these places, without its example."""
    names = _names(about, literal(folder), literal(base_model))
    return _CODE.get_template(names["template"]).render(names)


def serving_code(about: Mapping[str, Any], folder: str) -> str:
    """A module for MLflow to load. `folder` is relative to its file."""
    place = f"os.path.join(os.path.dirname(__file__), {literal(folder)})"
    return _CODE.get_template("card-serving.txt").render(_names(about, place, ""))


def _names(about: Mapping[str, Any], folder: str, base_model: str) -> dict[str, Any]:
    images, asking = about["base"]["modality"] == "image", about["asking"]
    classes = {
        about["auto_class"]: True,
        "AutoTokenizer": not images or about["class_prompts"],
        "AutoImageProcessor": images,
        "AutoConfig": about["adapter"],
        "GenerationConfig": about["adapter"] and about["generation"],
        "NoRepeatNGramLogitsProcessor": asking and asking["causal"] and asking["decoding"]["no_repeat_ngram"],
    }
    template = {"inputs": "images" if images else "texts", "choices": "prompts"}.get(about["card"], about["card"])
    return {
        **about,
        "template": f"card-{template}.txt",
        "folder": folder,
        "base_model": base_model,
        "local": about["base"]["local"],
        "images": images,
        "classes": [name for name, needed in classes.items() if needed],
        "trust": ", trust_remote_code=True" * about["remote_code"],
        "as_rgb": inspect.getsource(as_rgb),
        "transforms": dict(map(_as_function, parse_transform(about["transform"]), count(1))),
        "BASE_CONFIG": BASE_CONFIG,
    }


def _as_function(step: ImageTransform, number: int) -> tuple[str, str]:
    """Its name and its source, with the options written in."""
    name = f"{type(step).__name__.lower()}_{number}"
    source = textwrap.dedent(inspect.getsource(type(step).__call__)).replace("__call__(self, ", f"{name}(")
    return name, re.sub(r"self\.(\w+)", lambda option: literal(getattr(step, option[1])), source)


def _example(about: Mapping[str, Any]) -> str:
    if about["base"]["modality"] == "image":
        return '"image.png"'
    if about["auto_class"] == "AutoModelForMaskedLM":
        return 'f"Your {tokenizer.mask_token} text"'
    if about["asking"] is None:
        return '"Your text"'
    row = literal(dict.fromkeys(about["asking"]["fields"], "Your text"))
    return row + ', ["One choice", "Another"]' * (about["card"] == "choices")
