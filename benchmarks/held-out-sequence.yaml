# A text sequence on which no default was chosen. PHEME has no hub id, so it needs a --data-root that has it.
model: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 2, batch_size: 16, max_length: 64, lr: 2.0e-4}

defaults:
  limit: {train: 640, test: 500}

tasks:
  - name: hwu64
    data: {hub: DeepPavlov/hwu64}
    input: utterance
  - name: pheme
    data: {hub: local/pheme}
  - name: yahoo
    data: {hub: community-datasets/yahoo_answers_topics}
    input: question_title
    target: topic
  - name: imdb
    data: {hub: stanfordnlp/imdb}

strategies: [naive, vefa, ewc, coai]
