# No default was chosen on this task.
model: {id: facebook/dinov2-small, image_size: 42}
train: {epochs: 2, batch_size: 16}

defaults:
  kind: image-classification

tasks:
  - name: usps
    data: {hub: flwrlabs/usps}
    limit: {train: 400, test: 500}

probes:
  - name: shapes
    data: {builtin: shapes}
    limit: {train: 200}
  - name: caltech101
    data: {hub: flwrlabs/caltech101}

strategies: [lora, lora(targets='all'), vefa]
