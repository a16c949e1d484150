# Digits seen upright, rotated, then inverted and mirrored. Downloads no data.
model: {id: facebook/dinov2-small, image_size: 42}
train: {epochs: 2, batch_size: 16}

defaults:
  kind: image-classification
  data: {builtin: digits}
  limit: {train: 400, test: 200}

tasks:
  - name: upright
  - name: rotated
    transform: rotate(degrees=90)
  - name: inverted
    transform: invert+mirror

strategies: [naive, lora, vefa, ewc, coai]
