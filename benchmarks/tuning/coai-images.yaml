# For choosing defaults, on training rows that are held out. Run it with --plugin training_rows.py.
model: {id: facebook/dinov2-small, image_size: 42}
train: {epochs: 2, batch_size: 16, lr: 2.0e-5}

defaults:
  kind: image-classification
  limit: {train: 256, test: 200}

tasks:
  - name: mnist
    data: {source: training_rows, options: {hub: ylecun/mnist}}
  - name: usps
    data: {source: training_rows, options: {hub: flwrlabs/usps}}
    transform: invert+flip
  - name: rotated
    data: {source: training_rows, options: {hub: ylecun/mnist}}
    transform: rotate(degrees=270)

probes:
  - name: cifar10
    data: {source: training_rows, options: {hub: uoft-cs/cifar10}}
    input: img
    limit: {train: 200, test: 200}

strategies:
  - naive
  - coai(radius=50)
  - coai(radius=50, epsilon=0)
  - coai(radius=50, gamma2=0)
  - coai(radius=None)
  - coai(gamma1=0, gamma2=0, radius=50)
  - coai(gamma1=0, gamma2=0)
  - l2sp(strength=10)
  - l2sp(strength=300)
