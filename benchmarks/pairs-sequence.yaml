# 64 intents, two tasks on pairs, and rumours. PHEME has no hub id, so it needs a --data-root that has it.
model: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 2, batch_size: 32, max_length: 128, lr: 2.0e-4}

defaults:
  limit: {train: 2000, validation: 300, test: 500}  # from 640 rows, QNLI stays near chance

tasks:
  - name: hwu64
    data: {hub: DeepPavlov/hwu64}
    input: utterance
  - name: qnli
    data: {hub: nyu-mll/glue, config: qnli, test: validation}
    input: [question, sentence]
  - name: pheme
    data: {hub: local/pheme}
  - name: mrpc
    data: {hub: nyu-mll/glue, config: mrpc, test: validation}
    input: [sentence1, sentence2]
