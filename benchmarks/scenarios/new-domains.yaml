# One head tells rumours from news, in the tweets of four events in turn. PHEME needs a --data-root that has it.
model: sentence-transformers/paraphrase-MiniLM-L3-v2
heads: shared
train: {epochs: 2, batch_size: 16, max_length: 48, lr: 2.0e-4}
tasks:
  - name: pheme
    data: {hub: local/pheme}
    cut: {column: event}
strategies: [naive, naive+train(lr=5e-5), ewc, lwf, replay, nullspace]
