# One head gains GoEmotions' tags in three steps (Demszky et al., 2020). A step's rows are marked with its own alone.
# It reads the files of github.com/google-research/google-research/tree/master/goemotions under --data-root.
model: sentence-transformers/all-MiniLM-L6-v2
heads: shared
train: {epochs: 2, batch_size: 16, lr: 1e-4, head_lr: 1e-2}
tasks:
  - name: emotions
    kind: multi-label-classification
    data: {train: files/goemotions/train.tsv, test: files/goemotions/test.tsv, columns: [text, label, id]}
    labels: {
      0: admiration, 1: amusement, 2: anger, 3: annoyance, 4: approval, 5: caring, 6: confusion, 7: curiosity,
      8: desire, 9: disappointment, 10: disapproval, 11: disgust, 12: embarrassment, 13: excitement, 14: fear,
      15: gratitude, 16: grief, 17: joy, 18: love, 19: nervousness, 20: optimism, 21: pride, 22: realization,
      23: relief, 24: remorse, 25: sadness, 26: surprise, 27: neutral}
    cut: {classes: 3, seed: 0}
    limit: {train: 1500, test: 1000}
    metrics: [f1_micro, f1_macro]
strategies: [naive, lwf, replay]
