# coai-answers for 2 cores: 320 articles cut short, at a higher learning rate.
model: google-t5/t5-small
train: {epochs: 1, batch_size: 8, max_length: 96, lr: 1e-3, weight_decay: 0.01}
diagnostics: [agreement]

defaults:
  kind: text-generation
  data: {test: validation}
  generate: {max_new_tokens: 32}

tasks:
  - name: xsum
    data: {hub: EdinburghNLP/xsum}
    prompt: "summarize: {document}"
    target: summary
    limit: {train: 320, test: 64}

probes:
  - name: squad
    data: {hub: rajpurkar/squad}
    prompt: "question: {question} context: {context}"
    target: answers.text
    metrics: [exact_match, rouge_l]
    limit: {test: 128}
    train: {max_length: 256}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
