"""The scripts of docs/your-trainer.md on real data, with and without their line of `protect`, and what a step costs."""

import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import pandas
import torch
import transformers
from base_models import MINILM, score_of
from chat import INTENTS
from record import SEEDS, Record, data_root, spread, table

import clforget

PAGE = Path(__file__).parents[1] / "docs" / "your-trainer.md"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNPROTECTED = "Without `protect`"


def hub_rows(name: str, split: str) -> pandas.DataFrame:
    import datasets

    rows = datasets.load_dataset(str(data_root() / name), split=split)
    frame, names = rows.to_pandas(), getattr(rows.features.get("label"), "names", None)
    return frame.assign(label=[names[label] for label in frame.label]) if names else frame


def banking(split: str, intents: list[str] | None, each: int) -> pandas.DataFrame:
    rows = hub_rows("PolyAI/banking77", split).sample(frac=1, random_state=0)
    return (rows if intents is None else rows[rows.label.isin(intents)]).groupby("label").head(each)[["text", "label"]]


@contextmanager
def script(name: str, strategy: str | None, seed: int) -> Iterator[Any]:
    """In a folder of its own, a function that runs the page's script, with another strategy or with none."""
    found = re.search(rf"```python\n(# {name}\n.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    assert found is not None
    code = found[1].replace('"work",', f'"work", seed={seed},')
    code = re.sub(r'(?<=protect\(trainer, )"[^"]*"', repr(strategy), code)
    code = code if strategy else re.sub(r"clforget\.protect.*", "", code)
    with TemporaryDirectory() as folder, chdir(folder):
        Path(name).write_text(f"import transformers\ntransformers.set_seed({seed})\n{code}", "utf-8")
        yield lambda *arguments: subprocess.run([sys.executable, name, *arguments], check=True)


def chat(strategy: str | None, seed: int) -> dict[str, float]:
    train, test = banking("train", INTENTS, 32), banking("test", INTENTS, 15)
    dolly = json.loads((data_root() / "files" / "dolly" / "train.json").read_bytes())
    with script("tune_chat.py", strategy, seed) as run:
        train.to_csv("tickets.csv", index=False)
        test.to_csv("test.csv", index=False)
        Path("dolly.json").write_text(json.dumps([{"text": row["instruction"]} for row in dolly if not row["input"]]))
        run()
        task = {"name": "intents", "kind": "text-generation", "data": {"test": "test.csv"}, "target": "label"}
        task |= {"prompt": "Intent of: {text}", "metrics": ["exact_match"], "generate": {"max_new_tokens": 8}}
        probe = {"name": "drift", "kind": "prompts", "data": {"test": "dolly.json"}, "limit": {"test": 48}}
        scenario = {"name": "chat", "model": SMOLLM, "probes": [task, probe]}
        return {f.name: f.tuned or 0.0 for f in clforget.audit(scenario, tuned="assistant", diagnostics=False).findings}


def classes(strategy: str | None, seed: int) -> dict[str, float]:
    intents = sorted(set(hub_rows("PolyAI/banking77", "test").label))
    months = dict(zip(("january", "february"), (intents[0:70:7], intents[3:73:7]), strict=True))
    rows = {month: (banking("train", own, 30), banking("test", own, 40)) for month, own in months.items()}
    with script("add_classes.py", strategy, seed) as run:
        for start, month in zip((MINILM, "after-january"), months, strict=True):
            rows[month][0].to_csv(f"{month}.csv", index=False)
            run(start, f"{month}.csv", f"after-{month}")
        classifier = transformers.pipeline("text-classification", "after-february", batch_size=32)
        return {
            month: float((test.label == [answer["label"] for answer in classifier(list(test.text))]).mean())
            for month, (_, test) in rows.items()
        }


def sentences(strategy: str | None, seed: int) -> dict[str, float]:
    """A pair is two messages of one intent. The general sentences are WikiText's, and no part of STS-B."""
    train = banking("train", None, 26)
    pairs = [pair for _, own in train.groupby("label") for pair in pairwise(own.text)]
    paragraphs = pandas.read_parquet(next((data_root() / "Salesforce" / "wikitext").rglob("train*.parquet"))).text
    general = [own.strip() for text in paragraphs for own in text.split(" . ") if 8 <= len(own.split()) <= 30]
    with script("tune_encoder.py", strategy, seed) as run:
        pandas.DataFrame(pairs, columns=["anchor", "positive"]).to_csv("pairs.csv", index=False)
        Path("general.txt").write_text("\n".join(random.Random(0).sample(general, 2000)), "utf-8")
        run()
        return encoder_scores("encoder")


def encoder_scores(folder: str) -> dict[str, float]:
    """On the domain: how often a test message's nearest training message has its intent."""
    from sentence_transformers import SentenceTransformer

    model, train, test = SentenceTransformer(folder), banking("train", None, 10), banking("test", None, 10)
    known, asked = (model.encode(list(rows.text), normalize_embeddings=True) for rows in (train, test))
    nearest = train.label.to_numpy()[(asked @ known.T).argmax(1)]
    return {"domain": float((test.label == nearest).mean()), "stsb": score_of(folder, "stsb")}


class StepTimes(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def step_cost(batch_size: int, rounds: int = 3) -> dict[str, list[float]]:
    """The median seconds of a step of all of MiniLM's weights on Banking77, in rounds that take turns."""
    tokenizer, frame = transformers.AutoTokenizer.from_pretrained(MINILM), banking("train", None, 8)
    names = sorted(set(frame.label))
    rows = [{**tokenizer(text), "label": names.index(label)} for text, label in frame.to_numpy()]
    seconds: dict[str, list[float]] = {"plain": [], "ewc": []}
    with TemporaryDirectory() as folder, chdir(folder):
        for name in list(seconds) * rounds:
            torch.manual_seed(0)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=len(names))
            options: dict[str, Any] = {"per_device_train_batch_size": batch_size, "save_strategy": "no"}
            arguments, times = transformers.TrainingArguments("work", max_steps=16, **options), StepTimes()
            trainer = transformers.Trainer(model, arguments, None, rows, None, tokenizer, callbacks=[times])
            if name == "ewc":
                clforget.protect(trainer, "ewc(protect='old')", references={"old": rows[:200]})
            trainer.train()
            seconds[name].append(median(end - start for start, end in pairwise(times.ends)))
    return seconds


def tables(record: Record) -> dict[str, str]:
    def rows(measure: Any, strategies: list[str], seeds: Any, *columns: tuple[str, float, int]) -> list[list[str]]:
        found = []
        for strategy in [None, *strategies]:
            runs = [record(f"{measure.__name__} {strategy} {seed}", partial(measure, strategy, seed)) for seed in seeds]
            cells = (spread([run[name] for run in runs], scale, digits) for name, scale, digits in columns)
            found.append([f"`{strategy}`" if strategy else UNPROTECTED, *cells])
        return found

    added = rows(classes, ["analytic", "replay"], SEEDS, ("january", 100, 1), ("february", 100, 1))
    talked = rows(chat, ["rehearse"], SEEDS[:1], ("intents", 100, 1), ("drift", 1, 3))
    base = record("sentences base", partial(encoder_scores, MINILM))
    embedded = rows(sentences, ["lwf(protect='general')"], SEEDS, ("domain", 100, 1), ("stsb", 100, 1))
    costs = []
    for size in (8, 32):
        seconds = record(f"step {size}", partial(step_cost, size))
        ratios = [ewc / plain for plain, ewc in zip(seconds["plain"], seconds["ewc"], strict=True)]
        costs.append(
            [str(size), spread(seconds["plain"], 1000, 0), spread(seconds["ewc"], 1000, 0), spread(ratios, 1, 2)]
        )
    return {
        "trainer-chat": table(["`tune_chat.py`", "Exact match on the intents, %", "Drift, nats a token"], talked),
        "trainer-classes": table(["`add_classes.py`", "January's intents, %", "February's intents, %"], added),
        "trainer-sentences": table(
            ["`tune_encoder.py`", "Nearest message has the intent, %", "STS-B, Spearman in %"],
            [["Base model", spread([base["domain"]]), spread([base["stsb"]])], *embedded],
        ),
        "trainer-step": table(["Batch size", "Plain step, ms", "With `ewc`, ms", "Ratio"], costs),
        "trainer-method": record.provenance(),
    }
