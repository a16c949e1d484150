# Scored on GLUE's validation split. On a CPU without bf16 units, remove the dtype.
model: {id: FacebookAI/roberta-base, dtype: bfloat16}
train: {epochs: 1, batch_size: 16}

tasks:
  - name: sst2
    data: {hub: nyu-mll/glue, config: sst2, test: validation}
    input: sentence
    limit: {train: 9000}

strategies: [vefa]
