# VeFA paper, Tables 3 and 5: GPT-2 Medium on E2E, with DART and WebNLG as probes.
# For its other half, set model to openai-community/gpt2-large and VeFA's learning rate to 2e-2.
# The decoding and LoRA's settings are those of the LoRA paper, which it follows. The prompts are ours.
model: openai-community/gpt2-medium
train: {epochs: 5, batch_size: 8, warmup: 500, label_smoothing: 0.1, max_length: 256}
diagnostics: [layers]

defaults:
  kind: text-generation
  metrics: [bleu, nist, meteor, rouge_l, cider, perplexity]
  generate: {beams: 10, length_penalty: 0.9, no_repeat_ngram: 4, max_new_tokens: 64}

tasks:
  - name: e2e
    data: {hub: tuetschek/e2e_nlg}
    input: meaning_representation
    target: human_reference
    merge_references: true

probes:
  - name: dart
    data: {hub: Yale-LILY/dart, test: validation}
    input: tripleset
    target: annotations.text
  - name: webnlg
    data: {hub: webnlg-challenge/web_nlg, config: webnlg_challenge_2017}
    input: modified_triple_sets.mtriple_set
    target: lex.text

strategies:
  - lora(rank=4, alpha=32, dropout=0.1, lr=2e-4, weight_decay=0.01)
  - vefa(targets=None, lr=3e-2, weight_decay=0.01)  # on the query and the value
