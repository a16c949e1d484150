# One tagger learns CrossNER's domains in turn (Liu et al., 2021). Each brings new types, and leaves others unmarked.
# It reads the files of github.com/zliucr/CrossNER, as files/crossner/music-train.conll and so on under --data-root.
model: sentence-transformers/all-MiniLM-L6-v2
heads: shared
train: {epochs: 8, batch_size: 8, lr: 2e-4, head_lr: 1e-2}
defaults:
  kind: token-classification
  limit: {test: 200}
tasks:
  - {name: music, data: {train: files/crossner/music-train.conll, test: files/crossner/music-test.conll}}
  - {name: politics, data: {train: files/crossner/politics-train.conll, test: files/crossner/politics-test.conll}}
  - {name: ai, data: {train: files/crossner/ai-train.conll, test: files/crossner/ai-test.conll}}
strategies: [naive, extendner, replay(size=50)]
