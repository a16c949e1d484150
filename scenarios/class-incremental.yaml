# The 77 banking intents, 11 at a time, on one head that is never told the task.
model: sentence-transformers/all-MiniLM-L6-v2
heads: shared
train: {epochs: 2, batch_size: 16, max_length: 64}

tasks:
  - name: banking
    data: {hub: PolyAI/banking77}
    cut: {classes: 7, seed: 0}
    limit: {train: 440, test: 220}

strategies: [naive, frozen, ewc, replay, analytic, joint]
