# Digits seen upright, rotated, then inverted and mirrored. The probe is of shapes, which no task trains. Downloads no data.
model: {id: facebook/dinov2-small, image_size: 42}
train: {epochs: 2, batch_size: 16, lr: 2.0e-5}  # the default of 5e-5 is too high for this model

defaults:
  kind: image-classification
  data: {builtin: digits}
  limit: {train: 320, test: 200}

tasks:
  - name: upright
  - name: rotated
    transform: rotate(degrees=90)
  - name: inverted
    transform: invert+mirror

probes:
  - name: shapes
    data: {builtin: shapes}
    limit: {train: 160}

strategies: [naive, lora, vefa, ewc, coai]
