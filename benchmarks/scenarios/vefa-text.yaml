# No default was chosen on this model or this task.
model: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 2, batch_size: 16, max_length: 32}

tasks:
  - name: pheme
    data: {hub: local/pheme}
    limit: {train: 800}

probes:
  - name: hwu64
    data: {hub: DeepPavlov/hwu64}
    input: utterance
    limit: {train: 512}

strategies: [lora, "lora(targets='all', lr=3e-3)", vefa]
