# For choosing defaults, on training rows that are held out. Run it with --plugin training_rows.py.
model: {id: facebook/dinov2-small, image_size: 42}
train: {epochs: 2, batch_size: 16}

defaults:
  kind: image-classification

tasks:
  - name: mnist
    data: {source: training_rows, options: {hub: ylecun/mnist}}
    limit: {train: 320, test: 400}

probes:
  - name: cifar10
    data: {source: training_rows, options: {hub: uoft-cs/cifar10}}
    input: img
    limit: {train: 200, test: 200}

strategies:
  - lora
  - lora(targets='all')
  - lora(targets='all', lr=3e-3)
  - vefa(targets=None, lr=0.1)
  - vefa(lr=0.01)
  - vefa(lr=0.02)
  - vefa(lr=0.03)
