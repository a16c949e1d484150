# vefa-usps for 2 cores: fewer images and epochs.
model: {id: microsoft/resnet-18, image_size: 32}
heads: shared
train: {epochs: 2, batch_size: 32, lr: 1.0e-4, head_lr: 0}
diagnostics: [layers]

defaults: {kind: image-classification, limit: {test: 1000}}

pretraining:
  - name: mnist-pretraining
    data: {hub: ylecun/mnist}
    limit: {train: 5000}
    train: {epochs: 2, batch_size: 64, lr: 1.0e-3, head_lr: 1.0e-3}

tasks:
  - name: usps-seen
    data: {hub: flwrlabs/usps}
    where: {label: [0, 1, 2, 3, 4]}
    limit: {train: 640}

probes:
  - name: usps-unseen
    head: model
    data: {hub: flwrlabs/usps}
    where: {label: [5, 6, 7, 8, 9]}
  - name: mnist
    head: model
    data: {hub: ylecun/mnist}

strategies: [naive, lora, vefa(targets=None)]
