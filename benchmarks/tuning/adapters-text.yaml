# For choosing defaults, on training rows that are held out. Run it with --plugin training_rows.py.
model: sentence-transformers/paraphrase-MiniLM-L3-v2
train: {epochs: 2, batch_size: 16, max_length: 32}

tasks:
  - name: sst2
    data: {source: training_rows, options: {hub: nyu-mll/glue, config: sst2}}
    input: sentence
    limit: {train: 1000, test: 800}

probes:
  - name: banking77
    data: {source: training_rows, options: {hub: PolyAI/banking77}}
    limit: {train: 616, test: 400}

strategies:
  - lora
  - lora(targets='all')
  - lora(targets='all', lr=3e-3)
  - vefa(targets=None, lr=0.1)
  - vefa(lr=0.01)
  - vefa(lr=0.02)
  - vefa(lr=0.03)
