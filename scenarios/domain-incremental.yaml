# The same ten digits from two collections, MNIST and USPS, on one head, in both orders.
model: {id: facebook/dinov2-small, image_size: 42}
heads: shared
train: {epochs: 2, batch_size: 16, lr: 2.0e-5}

defaults:
  kind: image-classification
  limit: {train: 400, test: 500}

tasks:
  - name: mnist
    data: {hub: ylecun/mnist}
  - name: usps
    data: {hub: flwrlabs/usps}

orders:
  mnist-first: [mnist, usps]
  usps-first: [usps, mnist]

strategies: [naive, lora, vefa, ewc, joint]
