# CoAi paper, Tables 2 and 5: T5 on SQuAD, WMT16 and XSum, and its agreement with the base model.
# The learning rate, the batch size, ε and γ are points of the paper's grids. Ours: the epochs, prompts, lengths and beams.
model: google-t5/t5-small
independent: true
train: {epochs: 3, batch_size: 32, max_length: 512, lr: 2e-4, weight_decay: 0.01}
diagnostics: [agreement]

defaults:
  kind: text-generation
  data: {test: validation}
  generate: {beams: 4, max_new_tokens: 128}

tasks:
  - name: squad-questions
    data: {hub: rajpurkar/squad}
    prompt: "generate question: answer: {answers.text.0} context: {context}"
    target: question
    metrics: [bleu, bleu_1, bleu_2, bleu_3]
  - name: wmt16
    data: {hub: wmt/wmt16, config: ro-en}
    prompt: "translate Romanian to English: {translation.ro}"
    target: translation.en
    metrics: [bleu, bleu_1, bleu_2, bleu_3]
  - name: xsum
    data: {hub: EdinburghNLP/xsum}
    prompt: "summarize: {document}"
    target: summary
    metrics: [meteor, rouge_1, rouge_2, rouge_l]

strategies:
  - naive
  - lora
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the paper's settings
  - coai
