# No default of coai's was chosen on this model or these tasks.
model: distilbert/distilgpt2
train: {epochs: 1, batch_size: 8, max_length: 40, lr: 2.0e-4}

defaults:
  kind: text-generation
  metrics: [rouge_l, perplexity]
  limit: {train: 160, test: 100}

tasks:
  - name: yahoo
    data: {hub: community-datasets/yahoo_answers_topics}
    prompt: "Question: {question_title}\nTopic:"
    target: topic
  - name: sst2
    data: {hub: nyu-mll/glue, config: sst2, test: validation}
    prompt: "Review: {sentence}\nSentiment:"
  - name: paraphrases
    data: {hub: nyu-mll/glue, config: qqp, test: validation}
    where: {label: duplicate}
    prompt: "Question: {question1}\nIn other words:"
    target: question2
    generate: {max_new_tokens: 16}
    limit: {test: 48}

probes:
  - name: wikitext
    kind: language-modeling
    data: {hub: Salesforce/wikitext, config: wikitext-2-v1, test: validation}
    metrics: [perplexity]
    limit: {test: 30}

strategies: [naive, coai]
