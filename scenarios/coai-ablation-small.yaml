# coai-ablation for 2 cores: MiniLM on SST-2, with banking intents as a probe.
model: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 2, lr: 2e-4, weight_decay: 0.01}

tasks:
  - name: sst2
    data: {hub: nyu-mll/glue, config: sst2, test: validation}
    input: sentence
    limit: {train: 480}

probes:
  - name: banking77
    data: {hub: PolyAI/banking77}
    limit: {train: 1000, test: 500}

strategies:
  - naive
  - coai(epsilon=1e-3, gamma2=0, radius=None)  # WP
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper', radius=None)  # WP + CA
  - coai(epsilon=1e-3, gamma2=0.3, alignment='paper')  # the whole
  - coai(epsilon=0, gamma2=0.3, alignment='paper')  # the control: only dropout parts the two models
  - coai
