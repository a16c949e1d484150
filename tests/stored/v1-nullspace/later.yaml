name: nullspace
model: model
heads: shared
train: {epochs: 3, batch_size: 8, head_lr: 2.0e-2, patience: 2}
defaults: {limit: {validation: 4}}
tasks:
  - {name: first, data: {train: first.csv}}
  - {name: second, data: {train: second.csv}}
  - {name: third, data: {train: third.csv}}
