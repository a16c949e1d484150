"""Libraries that few users need, and that are installed as extras."""

from importlib.util import find_spec

from clforget.errors import UserError

#: For each extra: what needs it, the module that shows that it is there, and the package that has that.
EXTRAS = {
    "entities": ("token-classification", "seqeval", "seqeval"),
    "excel": ("reading a workbook", "python_calamine", "python-calamine"),
    "lm-eval": ("a probe from lm-evaluation-harness", "lm_eval", "lm-eval"),
    "meteor": ("the metric meteor", "nltk", "nltk"),
    "parallel": ("running on workers or a cluster", "distributed", "distributed"),
    "quantize": ("model.quantize", "bitsandbytes", "bitsandbytes"),
    "sentence": ("exporting a sentence encoder", "sentence_transformers", "sentence-transformers"),
    "timm": ("a timm model", "timm", "timm"),
    "tune": ("tuning", "optuna", "optuna"),
}


def require(extra: str) -> None:
    purpose, module, package = EXTRAS[extra]
    if find_spec(module) is None:
        raise UserError(f"{purpose} needs the extra {extra!r}. Install it with: pip install {package}")
