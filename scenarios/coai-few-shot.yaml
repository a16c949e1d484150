# CoAi paper, Figure 5: CoLA from training sets of several sizes.
# The sizes and the epochs are ours; the learning rate, the batch size, ε and γ are points of the paper's grids.
model: FacebookAI/roberta-large
independent: true
train: {epochs: 10, batch_size: 16, max_length: 128, lr: 2e-5, head_lr: 2e-5, weight_decay: 0.01}

defaults:
  data: {hub: nyu-mll/glue, config: cola, test: validation}
  input: sentence
  metrics: [mcc]

tasks:
  - {name: cola-100, limit: {train: 100}}
  - {name: cola-200, limit: {train: 200}}
  - {name: cola-500, limit: {train: 500}}
  - {name: cola-1000, limit: {train: 1000}}
  - {name: cola-2000, limit: {train: 2000}}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
