# No default was chosen on these tasks, or at this learning rate.
model: {id: facebook/dinov2-small, image_size: 42}
train: {epochs: 2, batch_size: 16, lr: 5.0e-5}

defaults:
  kind: image-classification
  limit: {train: 256, test: 200}

tasks:
  - name: shapes
    data: {builtin: shapes}
  - name: cifar10
    data: {hub: uoft-cs/cifar10}
    input: img
  - name: digits
    data: {builtin: digits}

probes:
  - name: caltech101
    data: {hub: flwrlabs/caltech101}

strategies: [naive, l2sp(strength=10), coai(epsilon=0), coai]
