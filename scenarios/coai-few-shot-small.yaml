# coai-few-shot for 2 cores: MiniLM, and two sizes.
model: sentence-transformers/all-MiniLM-L6-v2
independent: true
train: {epochs: 2, lr: 2e-4, weight_decay: 0.01}

defaults:
  data: {hub: nyu-mll/glue, config: cola, test: validation}
  input: sentence
  metrics: [mcc]

tasks:
  - {name: cola-100, limit: {train: 100}}
  - {name: cola-200, limit: {train: 200}}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
