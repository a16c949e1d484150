"""Memory, disk and speed at real size: on SmolLM2-135M-Instruct, and on random weights in the shape of Llama 3.2 1B.

Each figure comes from a process of its own. The chat rows are Dolly's, from $CLFORGET_DATA_ROOT/files/dolly.
"""

import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import large_jobs
import torch
import transformers
import typer

app = typer.Typer(help=__doc__)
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
Models = Annotated[list[str], typer.Option("--model", help="smol or 1b.")]


def alone(job: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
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
    return json.loads(Path(os.environ["CLFORGET_DATA_ROOT"], "files/dolly/train.json").read_bytes())


@app.command()
def memory(models: Models = ["smol", "1b"], tokens: int = 48) -> None:  # noqa: B006
    """Whole commands of two tasks, by default on so few tokens that the activations do not count."""
    rows = sorted(dolly()[:400], key=lambda row: -len(row["output"]))
    print("| Model | Strategy | MB | Model sizes | `peak_bytes` | Estimate | With libraries | Disk | Estimate |")
    for name in models:
        for dtype, bits, strategy in MEMORY_CASES[name]:
            with tempfile.TemporaryDirectory() as folder:
                scenario = {
                    "model": {"id": model_id(name), "dtype": dtype, "quantize": bits},
                    "train": {"updates": 2, "batch_size": 1, "max_length": tokens},
                    "tasks": [task(folder, f"task-{n}", rows[5 * n :][:5]) for n in range(2)],
                    "strategies": [strategy],
                }
                found = alone(large_jobs.whole_command, scenario, folder)
            megabytes = {key: f"{value / 1e6:,.0f}" for key, value in found.items()}
            cells = [
                f"{name}, {bits or dtype}",
                f"`{strategy}`",
                megabytes["memory"],
                f"{found['memory'] / found['model']:.2f}",
            ]
            cells += [megabytes[key] for key in ("peak_bytes", "estimated memory", "process", "disk", "estimated disk")]
            print("|", " | ".join(cells), "|", flush=True)


@app.command()
def speed(
    models: Models = ["smol", "1b"],  # noqa: B006
    jobs: Annotated[list[str], typer.Option("--job", help="A number of tokens, or chat.")] = ["2048", "8192", "chat"],  # noqa: B006
) -> None:
    """LoRA in bf16, beside TRL's SFTTrainer on the same tokens."""
    print("| Model | Job | Contender | Seconds | Speed | Peak MB | Loss |")
    for name in models:
        for job in jobs:
            with tempfile.TemporaryDirectory() as folder:
                scenario, first = speed_scenario(name, job, folder), None
                for contender in [
                    "TRL's defaults",
                    "TRL without checkpointing",
                    "TRL packed",
                    "TRL grouped",
                    "clforget",
                ]:
                    if large_jobs.applies(contender, scenario):
                        seconds, peak, loss = alone(large_jobs.timed, contender, scenario, folder)
                        first = first or seconds
                        cells = [
                            name,
                            job,
                            contender,
                            f"{seconds:.1f}",
                            f"{first / seconds:.2f}×",
                            f"{peak / 1e6:,.0f}",
                        ]
                        print("|", " | ".join(cells), f"| {loss:.3f} |", flush=True)


def speed_scenario(name: str, job: str, folder: str) -> dict[str, Any]:
    rows, small = dolly(), name == "smol"
    if job == "chat":
        rows, train = rows[: 1 + (64 if small else 24)], {"batch_size": 8, "max_length": 1024}
    else:
        count = 1 if int(job) > 4096 else 3 if small else 2
        rows = [
            {"text": " ".join(row["output"] for row in rows[n :: count + 1])[: 8 * int(job)]} for n in range(count + 1)
        ]
        # Without it, 8,192 tokens of the 1B shape take over 12 GB.
        train = {"batch_size": 1, "max_length": int(job), "gradient_checkpointing": int(job) > 4096 and not small}
    model = {"id": model_id(name), "dtype": "bfloat16"}
    return {"model": model, "train": {"epochs": 1, **train}, "tasks": [task(folder, "timed", rows)]}


if __name__ == "__main__":
    app()
