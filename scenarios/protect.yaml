# A chat model tuned on one task. General text protects its perplexity, and its own samples protect its answers.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train: {epochs: 1, batch_size: 8, max_length: 96, lr: 2e-4}

tasks:
  - name: e2e
    kind: text-generation
    data: {hub: tuetschek/e2e_nlg}
    prompt: "Describe this restaurant: {meaning_representation}"
    target: human_reference
    merge_references: true
    metrics: [bleu]
    generate: {max_new_tokens: 40}
    limit: {train: 120, test: 48}

references:
  - name: general
    kind: language-modeling
    data: {hub: Salesforce/wikitext, config: wikitext-2-v1}
    limit: {train: 500}

probes:
  - name: wikitext
    kind: language-modeling
    data: {hub: Salesforce/wikitext, config: wikitext-2-v1, test: validation}
    limit: {test: 100}
  - {name: drift, kind: prompts, data: {builtin: questions}}

strategies:
  - naive
  - rehearse
  - ewc(protect='general', samples=48, strength=10)
