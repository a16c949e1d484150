# CoAi paper, Table 4 and Figures 3 and 4: a new head on the frozen model, after it was tuned on another task.
# The learning rate, the batch size, ε and γ are points of the paper's grids; the epochs are ours.
# Ours too: the new head is a ridge regression, fitted to at most 10,000 rows.
model: FacebookAI/roberta-large
independent: true
train: {epochs: 3, batch_size: 32, max_length: 128, lr: 2e-5, head_lr: 2e-5, weight_decay: 0.01}
diagnostics: [geometry, tsne]

defaults:
  data: {hub: nyu-mll/glue, test: validation}

tasks:
  - name: mrpc
    data: {config: mrpc}
    input: [sentence1, sentence2]
    metrics: [f1_macro]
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
    limit: {train: 10000}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
