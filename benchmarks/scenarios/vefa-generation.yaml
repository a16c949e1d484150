# No default was chosen on this task. The model writes each story's topic.
model: distilbert/distilgpt2
train: {epochs: 2, batch_size: 8, max_length: 32}

tasks:
  - name: ag-news
    kind: text-generation
    data: {hub: fancyzhx/ag_news}
    metrics: [exact_match]
    limit: {train: 320, test: 300}

probes:
  - name: wikitext
    kind: language-modeling
    data: {hub: Salesforce/wikitext, config: wikitext-2-v1, test: validation}
    limit: {test: 30}

strategies: [lora, lora(targets='all'), vefa]
