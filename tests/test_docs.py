"""Runs each page's examples from top to bottom, for two updates a task, with tiny models and made-up data."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import datasets
import pytest
import tiny
from PIL import Image
from processes import Command

import clforget
from clforget.tasks.config import TrainSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXT_SETS = {
    "nyu-mll/glue/sst2": ["sentence"],
    "nyu-mll/glue/qqp": ["question1", "question2"],
    "fancyzhx/ag_news": ["text"],
    "fancyzhx/dbpedia_14": ["content"],
    "PolyAI/banking77": ["text"],
    "stanfordnlp/imdb": ["text"],
    "Salesforce/wikitext/wikitext-2-v1": ["text"],
    "tuetschek/e2e_nlg": ["meaning_representation", "human_reference"],
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Added to the commands of whole studies, whose other runs would only repeat other tests.
SHORTER = {
    "clforget run chat": "--set tasks.0.limit.test=4",
    f"clforget audit --base {SMOLLM} --tuned protected": "--max-drop 10",
    f"clforget repair chat --base {SMOLLM} --tuned plain --to repaired": "--max-drop 10 --set tasks.0.limit.test=4",
    "clforget run quickstart": "--set defaults.limit.train=20 --set defaults.limit.test=10",
    "python benchmarks/speed.py": "--updates 2 --rounds 1 sst2 e2e strategies steps fisher five-tasks",
}
GLUE_CONFIGS = [{"config_name": name, "data_dir": name} for name in ("sst2", "qqp")]


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    root = tmp_path_factory.mktemp("mirror")
    for name, columns in TEXT_SETS.items():
        for split, count in {"train": 316, "validation" if re.search("glue|wikitext", name) else "test": 14}.items():
            texts, labels = zip(*tiny.text_rows(count, range(14 if "banking" in name else 2), count), strict=True)
            cells = dict.fromkeys(columns, texts) | {"label": labels, "topic": labels}
            datasets.Dataset.from_dict(cells).to_parquet(root / name / f"{split}.parquet")
    (root / "nyu-mll/glue/README.md").write_text(f"---\nconfigs: {GLUE_CONFIGS}\n---\n")
    wikitext = [{"config_name": "wikitext-2-v1", "data_dir": "wikitext-2-v1"}]
    (root / "Salesforce/wikitext/README.md").write_text(f"---\nconfigs: {wikitext}\n---\n")
    for name in ("ylecun/mnist", "flwrlabs/usps"):
        for split, shades in {"train": range(20), "test": range(20, 30)}.items():
            rows = []
            for shade in shades:
                Image.new("L", (8, 8), shade).save(png := io.BytesIO(), "PNG")
                rows.append({"image": {"bytes": png.getvalue(), "path": None}, "label": shade % 2})
            datasets.Dataset.from_list(rows).to_parquet(root / name / f"{split}.parquet")
    return root


@pytest.fixture
def users_folder(mirror, bert_folder, dinov2_folder, monkeypatch):
    monkeypatch.setenv("CLFORGET_DATA_ROOT", str(mirror))
    # transformers takes a folder before a hub id of the same name.
    shutil.copytree(bert_folder, "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(bert_folder, "sentence-transformers/paraphrase-MiniLM-L3-v2")
    tiny.save_masked_model("distilbert/distilbert-base-uncased", "distilbert")
    tiny.save_text_model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert", labels=["NO", "YES"]
    )
    shutil.copytree(dinov2_folder, "facebook/dinov2-small")
    tiny.save_generative_model("HuggingFaceTB/SmolLM2-135M-Instruct", "llama")
    tiny.save_generative_model("distilbert/distilgpt2", "gpt2")
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    monkeypatch.syspath_prepend("benchmarks")
    monkeypatch.setattr("clforget.scenario.avalanche.from_benchmark.TrainSettings", partial(TrainSettings, updates=2))
    for name, labels in {"tickets": "ab", "questions": "cd"}.items():
        tiny.write_csv(Path(f"{name}.csv"), tiny.text_rows(8, labels))
    tiny.write_csv(Path("pairs.csv"), [(text, text[3:]) for text, _ in tiny.text_rows(8, "ab")], ("one", "other"))
    Path("general.txt").write_text("\n".join(tiny.WORDS))
    for split, count in {"train": 40, "test": 10}.items():
        rows = tiny.text_rows(count, ["billing", "faults", "other"], count)
        tickets = [("w1", text, queue, ["north", "south"][row % 2]) for row, (text, queue) in enumerate(rows)]
        tiny.write_csv(Path("tickets", f"{split}.csv"), tickets, ("subject", "body", "queue", "region"))


def examples(page):
    return re.findall(r"^```(yaml|python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shortened(line):
    return shlex.split(f"{line} {SHORTER.get(line, '')}", comments=True)


def run_line(words, cli, monkeypatch):
    match words:
        case ["clforget", *arguments]:
            done = cli(*arguments)
            assert done.status == 0, done.err
        case ["make", target]:  # what the target runs, without installing again
            plan = ["make", "--dry-run", "--no-print-directory", "--old-file=install", target]
            planned = subprocess.run(plan, cwd=ROOT, capture_output=True, text=True, check=True).stdout
            if target not in ("test", "gpu"):
                run_line(shortened(planned.strip().removeprefix(".venv/bin/")), cli, monkeypatch)
        case ["pip", "install", "-e", package]:  # for real, but into a folder that goes with the test
            install = ["pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target=site", package]
            subprocess.run([sys.executable, "-m", *install], check=True)
            monkeypatch.syspath_prepend(Path("site").resolve())
        case ["rm", file]:
            Path(file).unlink()
        case ["pytest", *_]:
            command = Command(*words[1:], main="pytest:console_main")
            assert command.wait() == 0, command.output
        case ["python", *arguments]:
            monkeypatch.setattr(sys, "argv", arguments)
            try:
                runpy.run_path(arguments[0], run_name="__main__")
            except SystemExit as stop:
                assert not stop.code
        case _:  # the MLflow tests start a server, and the shell is the reader's
            assert words in (["mlflow", "ui"], ["source", ".venv/bin/activate"])


@pytest.mark.filterwarnings("ignore:No loggers specified")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, users_folder, cli, monkeypatch):
    namespace = {}
    for language, code in examples(page):
        file = re.match(r"# (\S+\.(?:yaml|py))\n", code)
        if file:
            Path(file[1]).write_text(code)
        if language == "yaml":
            assert clforget.run(file[1], train={"epochs": 1}).runs
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(shortened(line), cli, monkeypatch)
        elif not file or file[1].startswith("tune_"):
            exec(code, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_is_that_of_the_code():
    generate = runpy.run_path(ROOT / "docs" / "generate.py")
    parts, pages = generate["parts"](), {page: page.read_text() for page in generate["PAGES"]}
    assert {page: generate["generated"](page, parts) for page in pages} == pages, "make docs writes it anew"
    assert [name for name in parts if f"<!-- generated: {name} -->" not in "".join(pages.values())] == []


def test_the_figures_are_those_that_were_recorded(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    figures = import_module("figures")
    tables = {}
    for name in figures.MEASUREMENTS:
        tables |= figures.tables_of(name, measures=False)
    texts = [page.read_text() for page in PAGES]
    assert [figures.filled(text, tables) for text in texts] == texts, "make figures writes them anew"
    assert sorted(mark[1] for text in texts for mark in figures.MARKED.findall(text)) == sorted(tables)


def test_the_site_builds_without_a_warning(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
