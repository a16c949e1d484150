# vefa-glue for 2 cores: SST-2 alone, for one epoch on 4,000 rows.
model: FacebookAI/roberta-base
train: {epochs: 1, batch_size: 32, head_lr: 4e-3, head_weight_decay: 0.05}
diagnostics: [layers]

tasks:
  - name: sst2
    data: {hub: nyu-mll/glue, config: sst2, test: validation}
    input: sentence
    limit: {train: 4000}

strategies:
  - vefa(targets=None, weight_decay=0.05)  # the paper adapts the query and the value
  - lora
