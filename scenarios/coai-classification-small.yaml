# coai-classification for 2 cores: MiniLM for one epoch on 160 rows of each task.
model: sentence-transformers/all-MiniLM-L6-v2
independent: true
train: {epochs: 1, max_length: 48, lr: 2e-4, weight_decay: 0.01}

defaults: {metrics: [f1_macro], limit: {train: 160, test: 200}}

tasks:
  - {name: pheme, data: {hub: local/pheme}}
  - {name: imdb, data: {hub: stanfordnlp/imdb}}
  - {name: ag-news, data: {hub: fancyzhx/ag_news}}
  - {name: hwu64, data: {hub: DeepPavlov/hwu64}, input: utterance}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
