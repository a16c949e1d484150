name: chat
model: model
train: {epochs: 6, batch_size: 4}
defaults: {kind: text-generation, metrics: [exact_match, perplexity]}
tasks:
  - {name: first, data: {train: first-train.jsonl, test: first-test.jsonl}}
  - {name: second, data: {train: second-train.jsonl, test: second-test.jsonl}}
strategies: ["lora(rank=2, lr=0.03)+replay(size=4)", "vefa"]
