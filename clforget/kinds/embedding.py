"""Texts as vectors, trained on pairs, triplets or scored pairs. The logits are an example's embeddings, side by side.

Pairs and triplets take the other documents of their batch as negatives (Henderson et al., 2017). Scored pairs take
CoSENT (Su, 2022). Where a distribution is needed, it is a Gaussian around each embedding of unit length.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from clforget.data.cells import as_text, filled_inputs, numbers_in
from clforget.data.queries import Query, by_query
from clforget.data.table import Row, Table, complete_rows
from clforget.data.target_leaks import check_target_hidden
from clforget.errors import UserError
from clforget.kinds.base import TaskKind
from clforget.options import option
from clforget.tasks.metrics.ranking import ranks_of
from clforget.tasks.task import ABSENT, EMBEDDED_TEXTS, EMBEDDING_HEAD, Example, Task
from clforget.utils.hashing import digest

if TYPE_CHECKING:
    from clforget.data.rows import Rows
    from clforget.evaluation.predictor import Predictor
    from clforget.scenario.task_schema import TaskConfig
    from clforget.tasks.metrics.scores import Metric

#: Of that Gaussian. The divergence between two embeddings is then this many times 1 − their cosine.
PRECISION = 20.0


@dataclass(frozen=True, kw_only=True)
class TextEmbedding(TaskKind):
    scale: float = option(20.0, "what cosines are multiplied by in the loss", above=0)
    query_prompt: str | None = option(None, "put before each query; None is the model's own")
    document_prompt: str | None = option(None, "put before each document; None is the model's own")
    keeps_index: bool = option(False, "in an audit, hold new queries on the base model's index to the limit too")

    default_metric = "ndcg_10"
    forms = ("ranks", "number")
    card = "sentences"
    compares_examples = True
    eval_batch_factor = 2

    @property
    def cache_key(self) -> Any:
        return [self.name, self.scale]

    def keys_not_inherited(self, defaults: Mapping[str, Any], entry: Mapping[str, Any]) -> set[str]:
        return {"labels", "target"} if "kind" in entry and defaults.get("kind") != self.name else set()

    def input_columns(self, config: TaskConfig) -> list[str]:
        return config.input or (["sentence1", "sentence2"] if _is_scored(config) else ["query", "document"])

    def target_columns(self, config: TaskConfig) -> list[str]:
        return [config.target] * _is_scored(config)

    def metrics_for(self, config: TaskConfig, known: Mapping[str, Metric]) -> tuple[Metric, ...]:
        return (known["spearman"],) if _is_scored(config) and not config.metrics else super().metrics_for(config, known)

    def check(self, config: TaskConfig) -> None:
        super().check(config)
        scored = _is_scored(config)
        for metric in config.task_metrics:
            if metric.form == ("ranks" if scored else "number"):
                remedy = "Remove target" if scored else "Name the column of the pairs' scores in target"
                raise UserError(f"{metric.name} cannot score {'scored pairs' if scored else 'retrieval'}. {remedy}.")
        if scored and config.data.corpus:
            raise UserError("scored pairs search no corpus. Remove target or data.corpus.")

    def _check_inputs(self, config: TaskConfig) -> None:
        if len(self.input_columns(config)) not in ((2,) if _is_scored(config) else (2, 3)):
            raise UserError("input takes a query, its document and perhaps a negative; or with target, two texts.")

    def read_rows(self, table: Table, config: TaskConfig, warn: Callable[[str], None]) -> list[Row]:
        inputs = self.input_columns(config)
        filled = list(map(all, zip(*(filled_inputs(table, [c], inputs[2:]) for c in inputs[:2]), strict=True)))
        if _is_scored(config):
            check_target_hidden(table, inputs, config.target)
            return complete_rows(table, config.target, numbers_in(table, config.target), filled, warn)
        texts = list(zip(*(map(as_text, table.columns[table.find(column)]) for column in inputs), strict=True))
        rows = complete_rows(table, inputs[1], [own[1:2] for own in texts], filled, warn)
        return [row._replace(text=Query.of(*texts[row.index_in_table])) for row in rows]

    def scored_rows(self, rows: Rows) -> Rows:
        return rows if _is_scored(rows.config) else by_query(rows)

    def head_name(self, task: str, offered: str | None) -> str:
        return EMBEDDING_HEAD

    def prompt_for(self, model: Any, role: str) -> str:
        given = {"query": self.query_prompt, "document": self.document_prompt}.get(role)
        return model.sentence_config.prompt_for(role) if given is None else given

    def encode(self, model: Any, task: Task, inputs: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
        from clforget.models.text.sentences import check_pools, encode_sentences  # slow to import
        from clforget.models.text.tokenized import Corpus, Encoded

        def encoded(texts: Sequence[str], role: str) -> dict[str, Encoded]:
            distinct = list(dict.fromkeys(texts))
            return dict(
                zip(distinct, encode_sentences(model, task, distinct, self.prompt_for(model, role)), strict=True)
            )

        check_pools(model)
        rows, corpus = list(inputs), None
        if isinstance(rows[0], Query):
            searched, rows = rows[0].corpus, [(str(row), *row.documents) for row in rows]
            firsts = encoded([row[0] for row in rows], "query")
            others = encoded([*searched, *(text for row in rows for text in row[1:])], "document")
            if documents := [others[text] for text in searched]:
                fingerprint = digest(*(torch.from_numpy(own.sequences[0].ids) for own in documents))
                corpus = Corpus({text: place for place, text in enumerate(searched)}, documents, fingerprint)
        else:
            firsts = others = encoded([text for row in rows for text in row], "any")
        examples = ([firsts[first], *map(others.__getitem__, rest)] for first, *rest in rows)
        return [
            Encoded(
                tuple(text.sequences[0]._replace(choices=place) for place, text in enumerate(texts)),
                cut=any(text.cut for text in texts),
                corpus=corpus,
            )
            for texts in examples
        ]

    def for_pretrained_head(self, model: Any, examples: Sequence[Example], like: Task) -> list[Example]:
        from clforget.models.text.sentences import as_sentence  # slow to import

        inputs = [e.input if e.task.head == EMBEDDING_HEAD else as_sentence(model, e) for e in examples]
        return like.examples(inputs, [()] * len(examples), [example.id for example in examples])

    def encode_target(self, example: Example, labels: Sequence[str]) -> list[float]:
        """The scale; a scored pair's task and score; and a hash of each text, which is 0 where there is none."""
        hashes = [_short_hash(sequence.ids.tobytes()) for sequence in example.input.sequences]
        is_scored = isinstance(example.target, float)
        scored = [_short_hash(example.task.name.encode()), example.target] if is_scored else [0, 0]
        return [
            getattr(example.task.kind, "scale", self.scale),
            *scored,
            *hashes,
            *[0] * (EMBEDDED_TEXTS - len(hashes)),
        ]

    def embeddings(self, logits: Tensor) -> Tensor:
        """[examples, 3, size], at a length of 1, or of 0 where an example has no such text."""
        return normalize(logits.unflatten(1, (EMBEDDED_TEXTS, -1)), dim=-1, eps=1e-6)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        texts, scale, scored_in, scores = self.embeddings(logits), *targets[:, :3].T
        by_score = _cosent(scale * (texts[:, 0] * texts[:, 1]).sum(-1), scores, scored_in)
        return by_score.where(
            scored_in > 0, _in_batch_negatives(texts, targets[:, 3:] * (scored_in == 0)[:, None], scale)
        )

    def sample(self, logits: Tensor) -> Tensor:
        mean = self.embeddings(logits.detach())
        return mean + torch.randn_like(mean) * mean.any(-1, keepdim=True) / PRECISION**0.5

    def log_likelihood(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.ndim < 3:  # not from `sample`
            return -self.losses(logits, targets)
        return -PRECISION / 2 * (self.embeddings(logits) - targets).square().sum((1, 2))

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        return -self.log_likelihood(logits, self.embeddings(reference))

    def predict(self, logits: Tensor, labels: Sequence[str]) -> list[float]:
        first, second, _ = self.embeddings(logits).unbind(1)
        return (first * second).sum(-1).tolist()

    def predict_split(self, predictor: Predictor, form: str) -> list[Any]:
        return (
            predictor.embeddings(2).prod(1).sum(-1).tolist() if form == "number" else self.ranks(predictor, predictor)
        )

    def ranks(self, asking: Predictor, indexing: Predictor) -> list[list[int]]:
        """Where each query's documents come, if one model embeds the queries and another the corpus."""
        corpus = indexing.examples[0].input.corpus
        count = len(corpus.documents)
        documents = indexing.on(indexing.task.examples(corpus.documents, [()] * count, [""] * count))
        relevant = [[corpus.positions[text] for text in example.target] for example in asking.examples]
        return ranks_of(asking.embeddings()[:, 0], documents.embeddings()[:, 0], relevant)


def _is_scored(config: TaskConfig) -> bool:
    return "target" in config.model_fields_set


def _short_hash(content: bytes) -> int:
    """Above 0, and exact in fp32."""
    return zlib.crc32(content) % (2**24 - 1) + 1


def _in_batch_negatives(texts: Tensor, hashes: Tensor, scale: Tensor) -> Tensor:
    """No negative is a document that the batch pairs with the same query."""
    queries, positives, candidates = hashes[:, 0], hashes[:, 1], hashes[:, 1:].T.flatten()
    similarities = scale[:, None] * (texts[:, 0] @ texts[:, 1:].transpose(0, 1).flatten(0, 1).T)
    relevant = (queries[:, None] == queries).float() @ (positives[:, None] == candidates).float() > 0
    own = torch.eye(*similarities.shape, dtype=torch.bool, device=texts.device)
    logits = similarities.masked_fill((relevant | (candidates == 0)) & ~own, ABSENT)
    return cross_entropy(logits, torch.arange(len(texts), device=texts.device), reduction="none")


def _cosent(similarities: Tensor, scores: Tensor, tasks: Tensor) -> Tensor:
    """log(1 + Σ exp(sᵢ − sⱼ)) over the pairs of a task's rows in which i has the lower score, for each of its rows."""
    same_task = tasks[:, None] == tasks
    excess = (similarities[:, None] - similarities).masked_fill(~same_task | (scores[:, None] >= scores), ABSENT)
    terms = excess.logsumexp(1).expand_as(same_task).masked_fill(~same_task, ABSENT)
    return torch.cat([torch.zeros_like(terms[:, :1]), terms], 1).logsumexp(1)
