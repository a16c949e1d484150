# For choosing defaults, on training rows that are held out. Run it with --plugin training_rows.py.
model: sentence-transformers/paraphrase-MiniLM-L3-v2
train: {epochs: 2, batch_size: 32, max_length: 32, lr: 2.0e-4}

tasks:
  - name: dbpedia
    data: {source: training_rows, options: {hub: fancyzhx/dbpedia_14}}
    input: content
    limit: {train: 400, test: 400}
  - name: sst2
    data: {source: training_rows, options: {hub: nyu-mll/glue, config: sst2}}
    input: sentence
    limit: {train: 5000, test: 1500}

strategies:
  - naive
  - coai(gamma1=0, gamma2=0)
  - coai(gamma1=0, gamma2=0, radius=250)
  - coai(gamma1=0, gamma2=0, radius=600)
