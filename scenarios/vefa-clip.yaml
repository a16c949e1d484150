# VeFA paper, Table 1: CLIP tuned on 16 images a class of each of seven sets, and scored on the other six.
# The settings are those of CLIP-LoRA, which the paper follows. For its other rows, set defaults.limit.shots to 1 or 4
# and train.updates to 500 times that. Ours: the hub copies of the data with their splits, and no augmentation.
# Flowers and UCF101 (a frame a clip) come from your --data-root, as local/NAME/{train,test}/LABEL/IMAGE.
model: openai/clip-vit-base-patch16
independent: true
probe_others: true
train: {updates: 8000, batch_size: 32, schedule: cosine, warmup: 0}
diagnostics: [layers]

defaults:
  kind: zero-shot-classification
  prompt: a photo of a {label}.
  limit: {shots: 16}

tasks:
  - {name: caltech101, data: {hub: flwrlabs/caltech101}}
  - {name: food101, data: {hub: ethz/food101, test: validation}}
  - {name: pets, data: {hub: timm/oxford-iiit-pet}}
  - {name: flowers, data: {hub: local/flowers102}}
  - {name: eurosat, data: {hub: tanganke/eurosat}}
  - {name: dtd, data: {hub: tanganke/dtd}}
  - {name: ucf101, data: {hub: local/ucf101}}

strategies:
  - lora(rank=2, alpha=1.414, dropout=0.25, targets=['q_proj', 'k_proj', 'v_proj'], lr=2e-4, weight_decay=0.01)
  - vefa(targets=['q_proj', 'k_proj', 'v_proj'])  # its learning rate is ours
