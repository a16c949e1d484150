# For choosing defaults, on training rows that are held out. Run it with --plugin training_rows.py.
model: sentence-transformers/paraphrase-MiniLM-L3-v2
train: {epochs: 2, batch_size: 16, max_length: 32, lr: 2.0e-4}

defaults:
  limit: {train: 400, test: 300}

tasks:
  - name: dbpedia
    data: {source: training_rows, options: {hub: fancyzhx/dbpedia_14}}
    input: content
  - name: sst2
    data: {source: training_rows, options: {hub: nyu-mll/glue, config: sst2}}
    input: sentence
  - name: qqp
    data: {source: training_rows, options: {hub: nyu-mll/glue, config: qqp}}
    input: [question1, question2]

probes:
  - name: banking77
    data: {source: training_rows, options: {hub: PolyAI/banking77}}
    limit: {train: 616, test: 400}

strategies:
  - naive
  - coai(radius=50)
  - coai(radius=50, epsilon=0)
  - coai(radius=50, gamma2=0)
  - coai(radius=None)
  - coai(gamma1=0, gamma2=0, radius=50)
  - coai(gamma1=0, gamma2=0)
  - l2sp(strength=0.3)
  - l2sp(strength=3)
