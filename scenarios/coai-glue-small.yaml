# coai-glue for 2 cores: MiniLM on 160 rows of two tasks.
model: sentence-transformers/all-MiniLM-L6-v2
independent: true
train: {epochs: 2, max_length: 64, lr: 2e-4, weight_decay: 0.01}

defaults:
  data: {hub: nyu-mll/glue, test: validation}
  limit: {train: 160, test: 400}

tasks:
  - name: qqp
    data: {config: qqp}
    input: [question1, question2]
  - name: mrpc
    data: {config: mrpc}
    input: [sentence1, sentence2]
    metrics: [f1_macro]

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
