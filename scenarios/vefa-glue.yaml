# VeFA paper, Tables 2, 4 and 7: roberta-base on six GLUE tasks, each from the pre-trained model.
# The paper quotes LoRA's figures from elsewhere, so LoRA's learning rate here is ours.
model: FacebookAI/roberta-base
independent: true
train: {batch_size: 64, max_length: 512}
diagnostics: [layers]

defaults:
  data: {hub: nyu-mll/glue, test: validation}

tasks:
  - name: sst2
    data: {config: sst2}
    input: sentence
    train: {epochs: 60, head_lr: 4e-3, head_weight_decay: 0.05}
    options: {vefa: {lr: 1e-2, weight_decay: 0.05}}
  - name: mrpc
    data: {config: mrpc}
    input: [sentence1, sentence2]
    train: {epochs: 30, head_lr: 4e-3, head_weight_decay: 0.01}
    options: {vefa: {lr: 1e-2, weight_decay: 0}}
  - name: cola
    data: {config: cola}
    input: sentence
    metrics: [mcc]
    train: {epochs: 80, head_lr: 1e-2, head_weight_decay: 0.01}
    options: {vefa: {lr: 1e-2, weight_decay: 0}}
  - name: qnli
    data: {config: qnli}
    input: [question, sentence]
    train: {epochs: 25, head_lr: 4e-3, head_weight_decay: 0.05}
    options: {vefa: {lr: 1e-2, weight_decay: 0.01}}
  - name: rte
    data: {config: rte}
    input: [sentence1, sentence2]
    train: {epochs: 80, head_lr: 4e-3, head_weight_decay: 0.1}
    options: {vefa: {lr: 4e-3, weight_decay: 0.1}}
  - name: stsb
    kind: text-regression
    data: {config: stsb}
    input: [sentence1, sentence2]
    train: {epochs: 50, head_lr: 4e-3, head_weight_decay: 0.1}
    options: {vefa: {lr: 4e-3, weight_decay: 0.1}}

strategies: [vefa(targets=None), lora(lr=4e-4)]  # the paper adapts the query and the value
