# No default was chosen on this model or these tasks. PHEME has no hub id, so it needs a --data-root that has it.
model: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 2, batch_size: 16, max_length: 32, lr: 2.0e-4}

defaults:
  limit: {train: 400, test: 400}

tasks:
  - name: yahoo
    data: {hub: community-datasets/yahoo_answers_topics}
    input: question_title
    target: topic
  - name: pheme
    data: {hub: local/pheme}
  - name: yelp
    data: {hub: Yelp/yelp_review_full}

probes:
  - name: hwu64
    data: {hub: DeepPavlov/hwu64}
    input: utterance
    limit: {train: 512, test: 500}

strategies: [naive, l2sp(strength=0.3), coai(epsilon=0), coai]
