# coai-generation for 2 cores: 48 rows of each task, cut short, and greedy decoding.
model: google-t5/t5-small
independent: true
train: {epochs: 1, batch_size: 8, max_length: 96, lr: 3e-4, weight_decay: 0.01}
diagnostics: [agreement]

defaults:
  kind: text-generation
  data: {test: validation}
  generate: {max_new_tokens: 32}
  limit: {train: 48, test: 32}

tasks:
  - name: squad-questions
    data: {hub: rajpurkar/squad}
    prompt: "generate question: answer: {answers.text.0} context: {context}"
    target: question
    metrics: [bleu]
  - name: wmt16
    data: {hub: wmt/wmt16, config: ro-en}
    prompt: "translate Romanian to English: {translation.ro}"
    target: translation.en
    metrics: [bleu]
  - name: xsum
    data: {hub: EdinburghNLP/xsum}
    prompt: "summarize: {document}"
    target: summary
    metrics: [meteor]

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
