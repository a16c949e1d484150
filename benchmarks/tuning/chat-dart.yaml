# As chat.yaml, on a task with longer answers.
model: {id: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
train: {epochs: 1, batch_size: 8}

tasks:
  - name: dart
    kind: text-generation
    data: {hub: Yale-LILY/dart, test: validation}
    prompt: "Put these facts into words: {tripleset}"
    target: annotations.text
    metrics: [perplexity]
    limit: {train: 200, test: 48}

probes:
  - {name: drift, kind: prompts, data: {builtin: questions, test: validation}}

strategies:
  - lora(rank=16, alpha=16, targets='all')
  - lora(rank=16, alpha=16, targets='all')+rehearse(strength=1)
  - lora(rank=16, alpha=16, targets='all')+rehearse(strength=3)
