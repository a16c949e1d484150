# VeFA paper, section 5.1: a ResNet-18 trained on MNIST is tuned on some USPS classes, and scored on the others too.
# The paper gives no settings for this, so all of them are ours.
model: {id: microsoft/resnet-18, image_size: 32}
heads: shared
train: {epochs: 10, batch_size: 64, lr: 1.0e-4, head_lr: 0}  # the head stays, or it would unlearn the unseen classes
diagnostics: [layers]

defaults: {kind: image-classification}

pretraining:
  - name: mnist-pretraining
    data: {hub: ylecun/mnist}
    train: {epochs: 3, lr: 1.0e-3, head_lr: 1.0e-3}

tasks:
  - name: usps-seen
    data: {hub: flwrlabs/usps}
    where: {label: [0, 1, 2, 3, 4]}

probes:
  - name: usps-unseen
    head: model
    data: {hub: flwrlabs/usps}
    where: {label: [5, 6, 7, 8, 9]}
  - name: mnist
    head: model
    data: {hub: ylecun/mnist}

strategies: [naive, lora, vefa(targets=None)]
