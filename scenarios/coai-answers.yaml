# CoAi paper, Table 6: T5's answers to SQuAD, after it was tuned to summarise. Read them in samples.html.
# The learning rate, the batch size, ε and γ are points of the paper's grids. Ours: the epochs, prompts, lengths and beams.
model: google-t5/t5-small
train: {epochs: 3, batch_size: 32, max_length: 512, lr: 2e-4, weight_decay: 0.01}
diagnostics: [agreement]

defaults:
  kind: text-generation
  data: {test: validation}

tasks:
  - name: xsum
    data: {hub: EdinburghNLP/xsum}
    prompt: "summarize: {document}"
    target: summary

probes:
  - name: squad
    data: {hub: rajpurkar/squad}
    prompt: "question: {question} context: {context}"
    target: answers.text
    metrics: [exact_match, rouge_l]

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
