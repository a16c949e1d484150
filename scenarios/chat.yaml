# A chat model learns to sort a shop's messages into queues, with and without rehearsal. It needs no data set.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train: {epochs: 1, batch_size: 8}

tasks:
  - name: tickets
    kind: text-generation
    data: {builtin: tickets}
    prompt: "Queue for: {text}"
    metrics: [exact_match]
    generate: {max_new_tokens: 4}
    limit: {train: 320, test: 48}

strategies:
  - lora(targets='all')
  - lora(targets='all')+rehearse
