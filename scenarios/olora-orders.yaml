# O-LoRA's three orders: T5-large writes the labels of four classification tasks.
# The model, the orders and the training settings are those of the authors' scripts, whose batch is 8 on each of 8 GPUs.
# Ours: the prompts and the rows. The Amazon reviews have no hub id, so they come from your --data-root, as
# local/amazon_review_full with the columns title, content and label.
model: google-t5/t5-large
train: {epochs: 1, batch_size: 8, accumulate: 8, max_length: 512, lr: 1.0e-4, schedule: constant, warmup: 0}

defaults:
  kind: text-generation
  target: label
  metrics: [exact_match]
  limit: {test: 7600}

tasks:
  - name: dbpedia
    data: {hub: fancyzhx/dbpedia_14}
    prompt: >-
      Is this about a Company, EducationalInstitution, Artist, Athlete, OfficeHolder, MeanOfTransportation, Building,
      NaturalPlace, Village, Animal, Plant, Album, Film or WrittenWork? {title}: {content}
    limit: {train: 14000}
  - name: amazon
    data: {hub: local/amazon_review_full}
    prompt: "Is this review very negative, negative, neutral, positive or very positive? {title}: {content}"
    limit: {train: 5000}
  - name: yahoo
    data: {hub: community-datasets/yahoo_answers_topics}
    prompt: >-
      Is this question on Society & Culture, Science & Mathematics, Health, Education & Reference, Computers & Internet,
      Sports, Business & Finance, Entertainment & Music, Family & Relationships or Politics & Government?
      {question_title} {question_content} {best_answer}
    target: topic
    limit: {train: 10000}
  - name: ag-news
    data: {hub: fancyzhx/ag_news}
    prompt: "Is this story World, Sports, Business or Sci/Tech? {text}"
    limit: {train: 4000}

orders:
  order-1: [dbpedia, amazon, yahoo, ag-news]
  order-2: [dbpedia, amazon, ag-news, yahoo]
  order-3: [yahoo, amazon, ag-news, dbpedia]

strategies:
  - naive
  - lora(alpha=32)
  - olora
