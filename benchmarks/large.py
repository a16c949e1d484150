"""Memory, disk and speed at real size: on SmolLM2-135M-Instruct, and on random weights in the shape of Llama 3.2 1B.

Each figure comes from a process of its own. The chat rows are Dolly's, from $CLFORGET_DATA_ROOT/files/dolly.
"""

import json
import multiprocessing
import random
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import large_jobs
import torch
import transformers
import typer
from record import Record, data_root, table

app = typer.Typer(help=__doc__)
TEXT = "the model that we tuned last month has learnt a new task and forgotten an old one"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B: dict[str, Any] = {
    **{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072},
}
#: The dtype, the quantization and the strategy. All of the 1B shape's weights would need over 22 GB to train.
MEMORY_CASES: dict[str, list[tuple[str, str | None, str]]] = {
    "smol": [("float32", None, text) for text in ("lora", "vefa", "nullspace(samples=4)", "naive", "ewc(samples=4)")],
    "1b": [
        *(("bfloat16", None, text) for text in ("lora", "vefa", "nullspace(samples=4)")),
        ("bfloat16", "4bit", "lora+ewc(samples=4)"),
    ],
}
LABELS = {"smol": "SmolLM2", "1b": "1B"}
#: So few that the activations do not count.
FEW_TOKENS = 24
IN_MEGABYTES = ("memory", "estimated memory", "process", "disk", "estimated disk")
Models = Annotated[list[str], typer.Option("--model", help="smol or 1b.")]


def alone(job: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["large_jobs"])  # which imports the libraries
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(job, *arguments).result()


def model_id(name: str) -> str:
    folder = Path("runs", "llama-1b-shape").resolve()
    if name == "1b" and not (folder / "model.safetensors").exists():
        alone(save_1b_shape, folder)
    return str(folder) if name == "1b" else SMOL


def save_1b_shape(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, model_max_length=LLAMA_1B["max_position_embeddings"])
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.LlamaConfig(**LLAMA_1B, **ids, tie_word_embeddings=True)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def task(folder: str, name: str, rows: list[dict[str, str]]) -> dict[str, Any]:
    data = {split: f"{folder}/{name}-{split}.json" for split in ("train", "test")}
    Path(data["train"]).write_text(json.dumps(rows[1:]))
    Path(data["test"]).write_text(json.dumps(rows[:1]))
    kind = "language-modeling" if "text" in rows[0] else "text-generation"
    return {"name": name, "kind": kind, "data": data, "metrics": ["perplexity"]}


def dolly() -> list[dict[str, str]]:
    return json.loads((data_root() / "files/dolly/train.json").read_bytes())


def made_up_texts(count: int, words: int) -> list[dict[str, str]]:
    """Where only their length matters. Each is cut at `max_length`."""
    generator = random.Random(0)
    return [{"text": " ".join(generator.choices(TEXT.split(), k=words))} for _ in range(count)]


def memory_of(name: str, dtype: str, bits: str | None, strategy: str, tokens: int) -> dict[str, int]:
    rows = made_up_texts(10, tokens)
    with tempfile.TemporaryDirectory() as folder:
        scenario = {
            "model": {"id": model_id(name), "dtype": dtype, "quantize": bits},
            "train": {"updates": 2, "batch_size": 1, "max_length": tokens},
            "tasks": [task(folder, f"task-{n}", rows[5 * n :][:5]) for n in range(2)],
            "strategies": [strategy],
        }
        return alone(large_jobs.estimated, scenario, folder) | alone(large_jobs.whole_command, scenario, folder)


def memory_table(record: Callable[[str, Callable[[], Any]], Any], models: Iterable[str], tokens: int) -> str:
    rows = []
    for name in models:
        for dtype, bits, strategy in MEMORY_CASES[name]:
            model = f"{LABELS[name]}, {bits or dtype}"
            found = record(f"{model}, {strategy}", partial(memory_of, name, dtype, bits, strategy, tokens))
            sizes, megabytes = found["memory"] / found["model"], (f"{found[key] / 1e6:,.0f}" for key in IN_MEGABYTES)
            rows.append([model, f"`{strategy.partition('(')[0]}`", f"{sizes:.2f}", *megabytes])
    header = ["Model", "Strategy", "Model sizes", "Memory", "Its estimate", "Whole process", "Disk", "Its estimate"]
    return table(header, rows, text_columns=2)


def tables(record: Record) -> dict[str, str]:
    return {"memory": f"{memory_table(record, MEMORY_CASES, FEW_TOKENS)}\n\n{record.provenance()}"}


@app.command()
def memory(models: Models = ["smol", "1b"], tokens: int = FEW_TOKENS) -> None:  # noqa: B006
    """Whole commands of two tasks, in MB. It measures afresh, and records nothing."""
    print(memory_table(lambda _, measure: measure(), models, tokens))


@app.command()
def speed(
    models: Models = ["smol", "1b"],  # noqa: B006
    jobs: Annotated[list[str], typer.Option("--job", help="A number of tokens, or chat.")] = ["2048", "8192", "chat"],  # noqa: B006
    contenders: Annotated[list[str], typer.Option("--contender")] = [*large_jobs.TRL_SETTINGS, "clforget"],  # noqa: B006
    profile: Annotated[bool, typer.Option(help="Show where the time goes.")] = False,
) -> None:
    """LoRA in bf16, beside TRL's SFTTrainer on the same tokens."""
    print("| Model | Job | Contender | Seconds | Peak MB | Loss |")
    for name, job in product(models, jobs):
        with tempfile.TemporaryDirectory() as folder:
            scenario = speed_scenario(name, job, folder)
            for contender in (own for own in contenders if large_jobs.applies(own, scenario)):
                try:
                    seconds, peak, loss = alone(large_jobs.timed, contender, scenario, folder, profile)
                    figures = f"{seconds:.1f} | {peak / 1e6:,.0f} | {loss:.3f}"
                except (BrokenProcessPool, torch.OutOfMemoryError):
                    figures = "out of memory | |"
                print(f"| {name} | {job} | {contender} | {figures} |", flush=True)


def speed_scenario(name: str, job: str, folder: str) -> dict[str, Any]:
    small = name == "smol"
    if job == "chat":
        rows, train = dolly()[: 1 + (32 if small else 16)], {"batch_size": 8, "max_length": 1024}
    else:
        count = 1 if int(job) > 4096 else 2 if small else 1
        rows = made_up_texts(count + 1, int(job))
        # Without it, 8,192 tokens of the 1B shape take over 12 GB.
        train = {"batch_size": 1, "max_length": int(job), "gradient_checkpointing": int(job) > 4096 and not small}
    model = {"id": model_id(name), "dtype": "bfloat16"}
    return {"model": model, "train": {"epochs": 1, **train}, "tasks": [task(folder, "timed", rows)]}


if __name__ == "__main__":
    app()
