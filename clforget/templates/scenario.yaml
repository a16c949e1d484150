# This runs as it is, on data that ships with scikit-learn:
#   clforget check THIS_FILE    says what was read
#   clforget run THIS_FILE      compares the strategies
# Then put your own model and tasks in. The scenario takes its name from this file.

model: {id: facebook/dinov2-small, image_size: 28}   # a hub id or a folder
heads: per-task                                      # or shared: one head, no task id at test time
train: {epochs: 1, batch_size: 16, lr: 5.0e-5}

defaults:                                            # keys that all tasks share
  kind: image-classification
  data: {builtin: digits}
  limit: {train: 160, test: 100}

tasks:                                               # trained in this order
  - name: upright
  - name: inverted
    transform: invert

strategies: [naive, vefa, "lora(rank=4)"]            # clforget list shows them all

# For text, the model, defaults and tasks above become:
#
# model: sentence-transformers/all-MiniLM-L6-v2
# tasks:
#   - name: tickets
#     data: {train: tickets/train.csv, test: tickets/test.csv}   # relative to this file
#     input: [subject, body]                                     # two columns make a pair
#     target: queue
#   - name: sentiment
#     data: {hub: nyu-mll/glue, config: sst2, test: validation}
#     input: sentence
#     target: label
#     limit: {train: 1000, test: 500}
# probes:                                                        # never trained on
#   - name: intents
#     data: {hub: PolyAI/banking77}
#     input: text
#     target: label
