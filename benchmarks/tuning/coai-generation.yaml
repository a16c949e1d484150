# For choosing defaults, on training rows that are held out. Run it with --plugin training_rows.py.
model: EleutherAI/pythia-14m
train: {epochs: 1, batch_size: 8, max_length: 48, lr: 3.0e-4}

defaults:
  kind: text-generation
  metrics: [perplexity]
  limit: {train: 320, test: 150}

tasks:
  - name: e2e
    data: {source: training_rows, options: {hub: tuetschek/e2e_nlg}}
    input: meaning_representation
    target: human_reference
  - name: titles
    data: {source: training_rows, options: {hub: fancyzhx/dbpedia_14}}
    input: content
    target: title
  - name: topics
    data: {source: training_rows, options: {hub: fancyzhx/ag_news}}

probes:
  - name: wikitext
    kind: language-modeling
    data: {source: training_rows, options: {hub: Salesforce/wikitext, config: wikitext-2-v1}}
    limit: {test: 40}

strategies:
  - naive
  - coai(radius=50)
  - coai(radius=50, epsilon=0)
  - coai(radius=50, gamma2=0)
  - coai(radius=None)
  - coai(gamma1=0, gamma2=0, radius=50)
  - coai(gamma1=0, gamma2=0)
  - l2sp(strength=1)
  - l2sp(strength=10)
