# A sentence encoder learns to search Cranfield's abstracts on aeronautics. STS-B shows what that costs it elsewhere.
# Under --data-root, it reads the collection in TREC's format, and the English files of stsb-multi-mt.
model: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 1, batch_size: 16, lr: 2e-4, max_length: 96}
defaults:
  kind: text-embedding
tasks:
  - name: cranfield
    data:
      source: trec
      options:
        documents: files/cranfield/cran.all.1400.xml
        topics: files/cranfield/cran.qry.xml
        qrels: files/cranfield/cranqrel.trec.txt
        by_position: true
      corpus: corpus
      holdout: 0.3
    metrics: [ndcg_10, recall_100, mrr_10]
probes:
  - name: stsb
    data: {test: files/stsb/en-test.csv, columns: [sentence1, sentence2, score]}
    target: score
references:
  - name: sentences
    data: {train: files/stsb/en-train.csv, columns: [sentence1, sentence2, score]}
    target: score
    limit: {train: 1000}
strategies: [naive, lwf(protect='sentences'), zscl(protect='sentences')]
