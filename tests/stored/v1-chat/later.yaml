name: chat
model: model
train: {epochs: 6, batch_size: 4}
defaults: {kind: text-generation, metrics: [exact_match, perplexity]}
tasks:
  - {name: first, data: {train: first-train.jsonl, test: first-test.jsonl}}
  - {name: second, data: {train: second-train.jsonl, test: second-test.jsonl}}
  - {name: third, data: {train: third-train.jsonl, test: third-test.jsonl}}
