# olora-orders for 2 cores: flan-t5-small on 240 rows a task, with short prompts.
model: google/flan-t5-small
train: {epochs: 1, batch_size: 8, max_length: 48, lr: 3.0e-4, schedule: constant, warmup: 0}

defaults:
  kind: text-generation
  target: label
  metrics: [exact_match]
  limit: {train: 240, test: 100}

tasks:
  - {name: dbpedia, data: {hub: fancyzhx/dbpedia_14}, prompt: "What kind of thing is this? {content}"}
  - {name: amazon, data: {hub: local/amazon_review_full}, prompt: "How positive is this review? {title}: {content}"}
  - name: yahoo
    data: {hub: community-datasets/yahoo_answers_topics}
    prompt: "Which topic is this question on? {question_title} {question_content}"
    target: topic
  - {name: ag-news, data: {hub: fancyzhx/ag_news}, prompt: "Which section is this story from? {text}"}

orders:
  order-1: [dbpedia, amazon, yahoo, ag-news]
  order-2: [dbpedia, amazon, ag-news, yahoo]
  order-3: [yahoo, amazon, ag-news, dbpedia]

strategies:
  - naive
  - lora(alpha=32)
  - olora
