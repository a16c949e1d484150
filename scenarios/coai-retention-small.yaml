# coai-retention for 2 cores: MiniLM tuned on 480 rows of CoLA.
model: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 2, max_length: 64, lr: 2e-4, weight_decay: 0.01}
diagnostics: [geometry, tsne]

defaults:
  data: {hub: nyu-mll/glue, test: validation}
  limit: {train: 480}

tasks:
  - name: cola
    data: {config: cola}
    input: sentence
    metrics: [mcc]

probes:
  - name: rte
    data: {config: rte}
    input: [sentence1, sentence2]
  - name: sst2
    data: {config: sst2}
    input: sentence
    limit: {train: 1000}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
