# CoAi paper, Table 3: its parts, added one by one, with a control that the paper lacks.
# The learning rate, the batch size, ε and γ are points of the paper's grids; the epochs are ours.
model: FacebookAI/roberta-large
independent: true
train: {epochs: 3, batch_size: 32, max_length: 128, lr: 2e-5, head_lr: 2e-5, weight_decay: 0.01}
diagnostics: [geometry]

defaults:
  data: {hub: nyu-mll/glue, test: validation}

tasks:
  - name: qqp
    data: {config: qqp}
    input: [question1, question2]
  - name: qnli
    data: {config: qnli}
    input: [question, sentence]
  - name: mrpc
    data: {config: mrpc}
    input: [sentence1, sentence2]
    metrics: [f1_macro]
  - name: rte
    data: {config: rte}
    input: [sentence1, sentence2]
  - name: sst2
    data: {config: sst2}
    input: sentence
  - name: cola
    data: {config: cola}
    input: sentence
    metrics: [mcc]

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0, radius=None)  # WP
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper', radius=None)  # WP + CA
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the whole
  - coai(epsilon=0, gamma2=0.3, alignment='paper')  # the control: only dropout parts the two models
  - coai
