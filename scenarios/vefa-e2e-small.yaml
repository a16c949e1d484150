# vefa-e2e for 2 cores: distilgpt2, fewer rows, greedy decoding, and WikiText as one more probe.
model: distilbert/distilgpt2
train: {epochs: 1, batch_size: 8, max_length: 128, label_smoothing: 0.1}
diagnostics: [layers]

defaults:
  kind: text-generation
  metrics: [bleu, nist, meteor, rouge_l, cider, perplexity]
  generate: {max_new_tokens: 48}
  limit: {test: 100}

tasks:
  - name: e2e
    data: {hub: tuetschek/e2e_nlg}
    input: meaning_representation
    target: human_reference
    merge_references: true
    limit: {train: 600}

probes:
  - name: dart
    data: {hub: Yale-LILY/dart, test: validation}
    input: tripleset
    target: annotations.text
    metrics: [bleu, perplexity]
  - name: webnlg
    data: {hub: webnlg-challenge/web_nlg, config: webnlg_challenge_2017}
    input: modified_triple_sets.mtriple_set
    target: lex.text
    metrics: [bleu, perplexity]
  - name: wikitext
    kind: language-modeling
    data: {hub: Salesforce/wikitext, config: wikitext-2-v1, test: validation}

strategies:
  - lora(rank=4, alpha=32, dropout=0.1, lr=1e-3, weight_decay=0.01)
  - vefa(targets=None, lr=3e-2, weight_decay=0.01)  # on the query and the value
