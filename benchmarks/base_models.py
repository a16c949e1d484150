"""Base models' scores on whole test sets, beside the published ones. Nothing is trained."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from record import Record, data_root, table

from clforget.evaluation.scoring import score
from clforget.integrations.external_models.evaluator import Evaluation, audited_scenario
from clforget.utils.device import pick_device

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"
#: lm-eval's tasks of these names, on files in which a row is already a prompt and its answers.
HARNESS_TASKS = {
    "lambada_openai": {
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "{{' ' + continuation}}",
        "metric_list": [
            {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
        ],
    },
    "piqa": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}Answer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc_norm", "aggregation": "mean", "higher_is_better": True}],
    },
}


def harness_probe(name: str, files: Path, folder: Path) -> dict[str, Any]:
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(files / name / "test.jsonl")}}}
    file = folder / f"{name}.yaml"
    file.write_text(yaml.safe_dump({"task": name, "test_split": "test", **source, **HARNESS_TASKS[name]}), "utf-8")
    return {"name": name, "data": {"lm_eval": str(file)}}


def sts_probe(files: Path) -> dict[str, Any]:
    data = {"test": str(files / "stsb" / "en-test.csv"), "columns": ["sentence1", "sentence2", "score"]}
    return {"name": "stsb", "kind": "text-embedding", "data": data, "target": "score"}


def score_of(model: str, name: str, **keys: Any) -> float:
    files = data_root().resolve() / "files"
    with TemporaryDirectory() as folder:
        probe = sts_probe(files) if name == "stsb" else harness_probe(name, files, Path(folder))
        scenario = audited_scenario({"model": model, "probes": [probe | keys]}, None, None, ())
        evaluator = Evaluation(scenario, None).base_evaluator(pick_device("auto"))
        (task,) = evaluator.probes
        return next(iter(score(task, task.test, evaluator.answers(task, shown=False)).values())) or 0.0


def tables(record: Record) -> dict[str, str]:
    rows = []
    for model, name, measure, published in [
        (MINILM, "stsb", "STS-B, Spearman of cosines (MTEB)", 82.03),
        (GPT2, "piqa", "PIQA, `acc_norm` (lm-eval)", 62.51),
        (GPT2, "lambada_openai", "LAMBADA, accuracy (lm-eval)", 32.56),
    ]:
        ours = record(name, partial(score_of, model, name))
        rows.append([model.partition("/")[2], measure, f"{100 * ours:.2f}", f"{published:.2f}"])
    scores = table(["Model", "Score, %", "Ours", "Published"], rows, text_columns=2)
    return {"base-models": f"{scores}\n\n{record.provenance()}"}
