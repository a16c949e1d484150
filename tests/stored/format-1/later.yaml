name: stored
model: model
train: {epochs: 2, batch_size: 8, lr: 3.0e-3, head_lr: 2.0e-2}
tasks:
  - {name: first, data: {train: first-train.csv, test: first-test.csv}}
  - {name: second, data: {train: second-train.csv, test: second-test.csv}}
  - {name: third, data: {train: third-train.csv, test: third-test.csv}}
