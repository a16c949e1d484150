# CoAi paper, Table 7 and Figure 2: PHEME, IMDB, AG News and HWU, each from the pre-trained model.
# The learning rate, the batch size, ε and γ are points of the paper's grids; the epochs are ours.
# PHEME has no hub id, so it comes from your --data-root, as local/pheme with the columns text and label.
model: FacebookAI/roberta-large
independent: true
train: {epochs: 3, batch_size: 32, max_length: 128, lr: 2e-5, head_lr: 2e-5, weight_decay: 0.01}
diagnostics: [geometry]

defaults: {metrics: [f1_macro]}

tasks:
  - {name: pheme, data: {hub: local/pheme}}
  - {name: imdb, data: {hub: stanfordnlp/imdb}}
  - {name: ag-news, data: {hub: fancyzhx/ag_news}}
  - {name: hwu64, data: {hub: DeepPavlov/hwu64}, input: utterance}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
