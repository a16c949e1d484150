"""Sentence encoders, against sentence-transformers and trec_eval."""

import json
import random
from pathlib import Path

import exports
import mlflow
import numpy as np
import pytest
import pytrec_eval
import tiny
import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import clforget
from clforget import UserError
from clforget.data.queries import Query
from clforget.kinds import KINDS
from clforget.runner.model_loading import load_source
from clforget.scenario.loader import load_scenario
from clforget.scenario.prepare import prepare
from clforget.tasks.metrics.ranking import ranks_of
from clforget.tasks.metrics.scores import METRICS
from clforget.tasks.task import EMBEDDING_HEAD, Task

KIND = KINDS["text-embedding"]
TEXTS = [text for text, _ in tiny.text_rows(60, "abcdefghij")]
PROMPTS = {"query": "w38 w39 ", "document": "w37 "}


def save_encoder(family="bert", pooling="mean", *, dense=False, include_prompt=True, **settings):
    plain = (
        tiny.save_generative_model("plain", family)
        if family in ("llama", "qwen3")
        else tiny.save_text_model("plain", family, **tiny.NO_DROPOUT)
    )
    parts = [modules.Transformer(plain), modules.Pooling(16, pooling, include_prompt=include_prompt)]
    parts += [modules.Dense(16, 8), modules.Normalize()] * dense
    model = SentenceTransformer(modules=parts, device="cpu", **settings)
    model.save("encoder", create_model_card=False)
    return str(Path("encoder").resolve())


def load(folder):
    return load_source({"id": folder, "revision": None, "dtype": "float32", "modality": "text"})


def batch_of(learner, inputs, targets, name="a"):
    task = Task(name, KIND, EMBEDDING_HEAD)
    task.train = task.examples(
        KIND.encode(learner.network.pretrained, task, inputs, targets), targets, [""] * len(inputs)
    )
    return task, learner.network.collate(task.train)


def retrieval(name="search", **keys):
    """Each query has two documents."""
    pairs = [(f"w{n} w{n + 1}", TEXTS[2 * n + m]) for n in range(20) for m in range(2)]
    files = {"train": pairs[:24], "test": pairs[24:]}
    data = {
        s: tiny.write_csv(Path(f"{name}-{s}.csv").resolve(), rows, ("query", "document")) for s, rows in files.items()
    }
    Path("corpus.txt").write_text("\n".join(TEXTS))
    return {"name": name, "kind": KIND.name, "data": data | {"corpus": str(Path("corpus.txt").resolve())}, **keys}


def similarity():
    rows = [(TEXTS[n], TEXTS[n + 20], n % 5) for n in range(20)]
    file = tiny.write_csv(Path("sts.csv").resolve(), rows, ("sentence1", "sentence2", "score"))
    return {"name": "sts", "kind": KIND.name, "data": {"test": file}, "target": "score"}, rows


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pooling": "cls", "dense": True},
        {"family": "mpnet", "prompts": PROMPTS, "include_prompt": False},
        {"family": "qwen3", "pooling": "lasttoken", "prompts": PROMPTS},
    ],
)
def test_texts_are_embedded_as_sentence_transformers_does(settings):
    folder = save_encoder(**settings)
    reference, learner = SentenceTransformer(folder, device="cpu"), tiny.learner_for(load(folder))
    _, batch = batch_of(learner, [Query.of(TEXTS[n], TEXTS[n + 5]) for n in range(5)], [()] * 5)
    queries, documents, absent = KIND.embeddings(learner.network(batch).logits).unbind(1)
    options = {"convert_to_tensor": True, "normalize_embeddings": True, "batch_size": 1}
    torch.testing.assert_close(queries, reference.encode_query(TEXTS[:5], **options), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(documents, reference.encode_document(TEXTS[5:10], **options), atol=1e-5, rtol=1e-4)
    assert not absent.any()


@pytest.mark.parametrize(
    ("keys", "message"), [({"pooling": "max"}, "pools by max"), ({"family": "llama"}, "chat templ")]
)
def test_an_encoder_that_cannot_be_run_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        clforget.run({"model": save_encoder(**keys), "tasks": [retrieval()]})


def test_the_length_limit_is_the_encoders_own():
    encoder = SentenceTransformer(save_encoder())
    encoder.max_seq_length = 8
    encoder.save("short", create_model_card=False)
    assert load("short").token_limit(Task("a", KIND, EMBEDDING_HEAD)) == 8


def test_a_corpus_may_have_no_header_and_may_go_with_the_training_rows(bert_folder):
    task = retrieval()
    Path("collection.tsv").write_text("".join(f"{number}\t{text}\n" for number, text in enumerate(TEXTS)))
    expected = clforget.run({"model": bert_folder, "tasks": [task]}, out="plain").runs[0].scores
    task["data"] |= {"corpus": "collection.tsv", "corpus_columns": ["id", "text"]}
    assert clforget.run({"model": bert_folder, "tasks": [task]}, out="first").runs[0].scores == expected
    Path("collection.tsv").unlink()
    later = clforget.run({"model": bert_folder, "tasks": [task, retrieval("next")]}, start="first", out="later")
    assert later.runs[0].trained_tasks == ["next"]


def test_a_chat_model_becomes_a_sentence_encoder():
    results = clforget.run({"model": exports.text_model("llama"), "tasks": [retrieval()]}, strategies=["lora"])
    encoder = SentenceTransformer(str(clforget.export(results, to="export")))
    order = encoder.similarity(encoder.encode(["w12 w13"]), encoder.encode(TEXTS))[0].argsort(descending=True).argsort()
    assert (order[24:26] + 1).tolist() == exports.predictions(results, "search")[0]


@pytest.mark.parametrize("columns", [2, 3, "scored"])
def test_the_losses_are_sentence_transformers_own(columns):
    folder = save_encoder()
    reference, learner = SentenceTransformer(folder, device="cpu"), tiny.learner_for(load(folder))
    texts, scores = [TEXTS[6 * n :][:6] for n in range(3 if columns == 3 else 2)], [0.0, 1.0, 1.0, 5.0, 2.0, 3.0]
    rows = list(zip(*texts, strict=True))
    inputs, targets = (rows, scores) if columns == "scored" else ([Query.of(*row) for row in rows], [()] * 6)
    loss = losses.CoSENTLoss if columns == "scored" else losses.MultipleNegativesRankingLoss
    expected = loss(reference)([reference.preprocess(own) for own in texts], torch.tensor(scores))
    torch.testing.assert_close(
        learner.network(batch_of(learner, inputs, targets)[1]).loss, expected, atol=1e-4, rtol=1e-4
    )


def test_no_document_of_a_query_is_its_negative(steady_bert):
    learner, (q, r, a, b) = tiny.learner_for(steady_bert), TEXTS[:4]
    _, batch = batch_of(learner, [Query.of(q, a), Query.of(q, b), Query.of(r, a)], [()] * 3)
    output = learner.network(batch)
    texts = KIND.embeddings(output.logits)
    expected = -(20 * texts[2, 0] @ texts[:2, 1].T).log_softmax(0)[0]
    torch.testing.assert_close(output.losses, torch.stack([0 * expected, 0 * expected, expected]))


def test_zscl_is_the_divergence_between_the_texts_similarities(steady_bert):
    learner = tiny.learner_for(steady_bert, "zscl(scale=5)")
    task, batch = batch_of(learner, [Query.of(*TEXTS[:2]), Query.of(*TEXTS[2:5])], [()] * 2)
    learner.begin_task(task)
    before = KIND.embeddings(learner.network(batch).logits).detach().flatten(0, 1)[[0, 1, 3, 4, 5]]
    for weight in learner.run.trainable().values():
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    now = KIND.embeddings(learner.make_step(learner.network(batch), 1.0, terms := {}).logits).flatten(0, 1)[
        [0, 1, 3, 4, 5]
    ]
    total = 0
    for text in range(5):
        p, q = ((5 * z[[n for n in range(5) if n != text]] @ z[text]).softmax(0) for z in (before, now))
        total += (p * (p / q).log()).sum()
    torch.testing.assert_close(terms["zscl"], total / 5)


def test_retrieval_is_scored_as_trec_eval_does():
    generator = random.Random(0)
    queries, documents = torch.randn(230, 8, generator=torch.Generator().manual_seed(0)).split([30, 200])
    relevant = [generator.sample(range(200), generator.choice([1, 5, 40])) for _ in queries]
    qrels = {str(n): {str(d): 1 for d in own} for n, own in enumerate(relevant)}
    ranked = {
        str(n): sorted(enumerate(row), key=lambda pair: -pair[1])
        for n, row in enumerate((queries @ documents.T).tolist())
    }
    measures = {"ndcg_10": "ndcg_cut_10", "recall_10": "recall_10", "recall_100": "recall_100", "mrr_10": "recip_rank"}
    for name, measure in measures.items():
        run = {query: {str(d): s for d, s in own[: int(name.split("_")[1])]} for query, own in ranked.items()}
        expected = np.mean(
            [own[measure] for own in pytrec_eval.RelevanceEvaluator(qrels, {measure}).evaluate(run).values()]
        )
        assert METRICS[name](relevant, ranks_of(queries, documents, relevant), ()) == pytest.approx(expected) != 0


def test_a_collapsed_model_finds_nothing():
    assert ranks_of(torch.ones(1, 2), torch.ones(50, 2), [[0, 1]]) == [[49, 50]]


def test_held_out_queries_keep_their_documents_and_search_the_whole_file():
    task = retrieval()
    task["data"] = {"train": task["data"]["train"], "holdout": 0.25}
    splits = prepare(load_scenario({"model": "none", "tasks": [task]}), None).tasks[0].splits
    queries = splits["test"].texts()
    assert len(queries) == 3 and not {*queries} & {*splits["train"].texts()}
    assert {len(target) for target in splits["test"].targets} == {2} and queries[0].corpus == TEXTS[:24]


def test_a_trec_collection_is_read():
    Path("documents.xml").write_text(
        "<DOC><DOCNO> a </DOCNO><TEXT>one\n <P>two</P></TEXT></DOC>"
        "<doc><docno>b</docno><text>x<y and</text><text>z</text></doc>"
    )
    Path("topics.xml").write_text(
        "<top><num> Number: 7 <title> Topic: first <desc> long </top><top><num>9</num><title>second</title></top>"
    )
    Path("qrels.txt").write_text("7 0 a 2\n7 0 b -1\n\n9 0 b 1\n")
    source = clforget.plugin_system.registry.Registry().sources["trec"]
    pairs = [{"query": "first", "document": "one two"}, {"query": "second", "document": "x<y and z"}]
    assert source().read(Path()) == {"train": pairs, "corpus": {"document": ["one two", "x<y and z"]}}
    with pytest.raises(UserError, match="line 1 is not a known topic"):
        source(by_position=True).read(Path())


def test_the_export_scores_the_same_in_sentence_transformers_and_is_audited():
    base, (probe, pairs) = save_encoder(dense=True), similarity()
    task = retrieval(query_prompt="w39 ")
    Path("general.txt").write_text("\n".join(TEXTS[40:]))
    general = {"name": "general", "kind": "language-modeling", "data": {"train": "general.txt"}}
    scenario = {"model": base, "train": {"lr": 3e-2, "batch_size": 8}, "tasks": [task], "probes": [probe]}
    strategies = ["naive", "zscl(protect='general')", "lora+ewc(protect='known')"]
    results = clforget.run(
        scenario | {"references": [general, retrieval("known")], "diagnostics": True}, strategies=strategies
    )
    folder = clforget.export(results, strategy="naive", to="export", register="encoder")
    old, new = (SentenceTransformer(str(own), device="cpu") for own in (base, folder))

    def ranks(asking, indexing):
        queries = asking.encode([f"w39 w{n} w{n + 1}" for n in range(12, 20)])
        order = new.similarity(queries, indexing.encode_document(TEXTS)).argsort(descending=True).argsort() + 1
        return [own[2 * n :][:2] for n, own in enumerate(order.tolist(), 12)]

    assert ranks(new, new) == exports.predictions(results, "search") != ranks(old, old)
    np.testing.assert_allclose(new.encode_query("w1"), new.encode("w39 w1"), atol=1e-6)
    first, second, scores = map(list, zip(*pairs, strict=True))
    expected = spearmanr(new.similarity_pairwise(new.encode(first), new.encode(second)), scores).statistic
    assert results.runs[0].scores["sts"][-1] == pytest.approx(expected)
    assert exports.from_card(folder)["answer"]("w1") == mlflow.pyfunc.load_model("models:/encoder/1").predict(["w1"])[0]
    with pytest.raises(UserError, match="without --adapter"):
        clforget.export(results, strategy=strategies[2], to="adapter", adapter=True)

    for keeps_index in (False, True):
        task["keeps_index"] = keeps_index
        found = clforget.audit(scenario, tuned=folder, max_drop=0.5)
        whole, crossed, _ = found.findings
        assert whole.tuned == pytest.approx(results.runs[0].scores["search"][-1])
        assert crossed.tuned == pytest.approx(METRICS["ndcg_10"]([], ranks(new, old), ())) != whole.tuned
        assert (crossed.name, crossed.limit) == ("search (new queries, old index)", 0.5 if keeps_index else None)


def test_another_corpus_is_scored_anew(bert_folder):
    scenario = {"model": bert_folder, "tasks": [retrieval(metrics=["mrr_10"])]}
    before = clforget.run(scenario).runs[0].scores["search"]
    Path("corpus.txt").write_text(TEXTS[0])
    assert clforget.run(scenario).runs[0].scores["search"][0] > before[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metrics": ["spearman"]}, "spearman cannot score retrieval"),
        ({"input": ["query"]}, "input takes a query, its document"),
        ({"target": "score"}, "scored pairs search no corpus"),
        ({"kind": "text-classification"}, "data.corpus is for kind: text-embedding"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        load_scenario({"model": "none", "tasks": [retrieval(**keys)]})


def test_a_classifier_pools_as_the_sentence_encoder_does_where_it_is_asked_to(scored_logits):
    base, (task, rows) = save_encoder(pooling="mean", dense=True), exports.text_task("a", "xyz")
    scenario = {
        "model": {"id": base, "pooling": "sentence"},
        "heads": "shared",
        "train": exports.TRAIN,
        "tasks": [task],
    }
    results = clforget.run(scenario, strategies=["lora"])
    folder = clforget.export(results, to="export")
    texts, scored = [text for text, _ in rows], scored_logits["a"]
    torch.testing.assert_close(
        SentenceTransformer(str(folder)).encode(texts, convert_to_tensor=True), scored, atol=1e-5, rtol=1e-4
    )
    assert list(map(exports.from_card(folder)["answer"], texts)) == exports.predictions(results, "a")
    assert [module["path"] for module in json.loads((folder / "modules.json").read_text())][1:] == [
        "1_Pooling",
        "2_Dense",
        "3_Dense",
    ]
    assert clforget.audit(scenario, tuned=folder).findings[0].tuned == results.runs[0].scores["a"][-1]
    with pytest.raises(UserError, match="reads one text at a time"):
        clforget.run(scenario | {"tasks": [task | {"input": ["text", "other"]}]}, out="pairs")


scored_logits = exports.scored_logits
