# vefa-clip for 2 cores: SigLIP tuned on 4 images a class of CIFAR-10, and scored on Caltech-101 and MNIST.
model: google/siglip-base-patch16-224
train: {epochs: 4, batch_size: 20, schedule: cosine, warmup: 0}

defaults:
  kind: zero-shot-classification
  prompt: a photo of a {label}.

tasks:
  - name: cifar10
    data: {hub: uoft-cs/cifar10}
    input: img
    limit: {shots: 4, test: 150}

probes:
  - name: caltech101
    data: {hub: flwrlabs/caltech101}
    limit: {test: 60}
  - name: mnist
    data: {hub: ylecun/mnist}
    prompt: a photo of the number {label}.
    limit: {test: 100}

strategies:
  - lora(rank=2, alpha=1.414, targets=['q_proj', 'k_proj', 'v_proj'], lr=2e-3)
  - vefa(targets=['q_proj', 'k_proj', 'v_proj'])
