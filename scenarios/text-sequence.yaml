# The strategies for classifiers on four unlike text tasks in a row, with banking intents as a probe.
model: sentence-transformers/paraphrase-MiniLM-L3-v2
train: {epochs: 2, batch_size: 16, max_length: 32, lr: 2.0e-4}

defaults:
  limit: {train: 640, validation: 200, test: 400}

tasks:
  - name: ag-news
    data: {hub: fancyzhx/ag_news}
  - name: sst2
    data: {hub: nyu-mll/glue, config: sst2, test: validation}
    input: sentence
  - name: dbpedia
    data: {hub: fancyzhx/dbpedia_14}
    input: content
  - name: qqp
    data: {hub: nyu-mll/glue, config: qqp, test: validation}
    input: [question1, question2]
    train: {max_length: 64}

probes:
  - name: banking77
    data: {hub: PolyAI/banking77}
    limit: {train: 616, validation: null, test: 400}

strategies:
  - naive
  - naive+train(lr=5e-5)
  - frozen
  - joint
  - nullspace
  - ewc
  - si
  - mas
  - l2sp
  - lwf
  - wise_ft
  - replay
  - agem
  - lora
  - olora
  - isolated
  - vefa
  - lorfa
  - vera
  - bitfit
  - adapter
  - ranpac
  - coai
  - scl
  - r3f
  - freelb
