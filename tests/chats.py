"""A tiny chat model, a task that ruins it, and plain transformers' view of how far it has drifted."""

from pathlib import Path

import tiny
import torch
import transformers
from torch.distributions import Categorical, kl_divergence

QUESTIONS = [f"a photo of {one} {other}" for one in "xyz" for other in ("yes", "no", "x", "y")]
PROBE = {"name": "drift", "kind": "prompts", "data": {"test": "questions.txt"}, "answer_tokens": 6}


def scenario(family="llama", **keys):
    Path("questions.txt").write_text("\n".join(QUESTIONS))
    sizes = {"train": 16, "test": 8}
    data = {
        split: tiny.write_csv(Path(f"{split}.csv"), tiny.text_rows(n, ["yes", "no"], n)) for split, n in sizes.items()
    }
    task = {"name": "labels", "kind": "text-generation", "data": data, "metrics": ["perplexity"]}
    model = tiny.save_generative_model(Path("base").resolve(), family)
    return {"name": "chat", "model": model, "train": {"batch_size": 8, "lr": 1e-2}, "tasks": [task], **keys}


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return tiny.hf_class(config.model_type).from_pretrained(folder).eval()


@torch.no_grad()
def drift(base_folder, tuned_folder, questions=QUESTIONS, tokens=6):
    """The exact KL a token on the base model's greedy answers, and those answers."""
    base, tuned = load(base_folder), load(tuned_folder)
    tokenizer, divergences, answers = transformers.AutoTokenizer.from_pretrained(base_folder), [], []
    for question in questions:
        if base.config.is_encoder_decoder:
            ids = tokenizer(question, return_tensors="pt").input_ids
            whole = base.generate(ids, max_new_tokens=tokens)
            inputs, start = {"input_ids": ids, "decoder_input_ids": whole[:, :-1]}, 1
        else:
            chat = [{"role": "user", "content": question}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
            whole = base.generate(ids, max_new_tokens=tokens, eos_token_id=[2, 3])
            inputs, start = {"input_ids": whole[:, :-1]}, ids.shape[1]
        before, after = (Categorical(logits=model(**inputs).logits[0, start - 1 :]) for model in (base, tuned))
        divergences.append(kl_divergence(before, after))
        answers.append(whole[0, start:].tolist())
    return torch.cat(divergences).mean().item(), answers
