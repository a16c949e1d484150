# One GLUE task of a larger size, on which the bound on the weights has time to bind.
model: sentence-transformers/paraphrase-MiniLM-L3-v2
train: {epochs: 2, batch_size: 32, max_length: 32, lr: 2.0e-4}

tasks:
  - name: sst2
    data: {hub: nyu-mll/glue, config: sst2, test: validation}
    input: sentence
    limit: {train: 5000}

strategies: [naive, coai]
