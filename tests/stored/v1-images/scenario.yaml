name: images
model: model
train: {epochs: 4, batch_size: 8, lr: 1.0e-2, head_lr: 5.0e-2}
defaults: {kind: image-classification, data: {builtin: digits}, where: {label: [0, 1, 4]}, limit: {train: 24, test: 12}}
tasks:
  - {name: first}
  - {name: second, transform: rotate}
strategies: ["vefa", "coai"]
