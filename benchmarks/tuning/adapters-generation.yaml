# For choosing defaults, on training rows that are held out. Run it with --plugin training_rows.py.
model: distilbert/distilgpt2
train: {epochs: 2, batch_size: 8, max_length: 32}

defaults:
  metrics: [perplexity]

tasks:
  - name: dbpedia
    kind: text-generation
    data: {source: training_rows, options: {hub: fancyzhx/dbpedia_14}}
    input: content
    limit: {train: 320, test: 100}

probes:
  - name: wikitext
    kind: language-modeling
    data: {source: training_rows, options: {hub: Salesforce/wikitext, config: wikitext-2-v1}}
    limit: {test: 30}

strategies:
  - lora
  - lora(targets='all')
  - lora(targets='all', lr=3e-3)
  - vefa(targets=None, lr=0.1)
  - vefa(lr=0.01)
  - vefa(lr=0.02)
  - vefa(lr=0.03)
