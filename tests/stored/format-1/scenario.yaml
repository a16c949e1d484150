name: stored
model: model
train: {epochs: 4, batch_size: 8, lr: 3.0e-3, head_lr: 2.0e-2}
tasks:
  - {name: first, data: {train: first-train.csv, test: first-test.csv}}
  - {name: second, data: {train: second-train.csv, test: second-test.csv}}
strategies: ["lora(rank=2, lr=0.03)+ewc", "replay(size=4)"]
