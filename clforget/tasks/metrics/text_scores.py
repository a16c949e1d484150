"""Scores of generated text over a whole corpus, in which each example has one or more references."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace

from clforget.tasks.metrics.ngrams import Ngram, compared, ngrams, signed_words, spaced, words

_NIST_ORDERS = range(1, 6)
_NIST_BETA = math.log(2) / math.log(1.5) ** 2  # outputs of two thirds of the references' length lose half the score
_CIDER_ORDERS = range(1, 5)
_CIDER_SIGMA = 6


def _check(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> None:
    if len(references) != len(outputs):
        raise ValueError(f"{len(outputs)} outputs cannot be scored against references for {len(references)} examples")
    if len(outputs) == 0:
        raise ValueError("there are no outputs to score")
    # A bare string would pass for many references of one character each.
    if any(isinstance(group, str) or len(group) == 0 for group in references):
        raise ValueError("each example needs a list of one or more references")


def exact_match(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> float:
    """Share of outputs that equal one of their references, case included, once both are stripped."""
    _check(references, outputs)
    return fmean(output.strip() in map(str.strip, group) for group, output in zip(references, outputs, strict=True))


def bleu(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> float:
    """sacrebleu's corpus BLEU with its defaults (13a tokens, case kept, exponential smoothing), from 0 to 1."""
    return bleu_n(references, outputs, 4)


def bleu_n(references: Sequence[Sequence[str]], outputs: Sequence[str], order: int) -> float:
    """Cumulative BLEU over n-grams of up to `order` tokens, from 0 to 1.

    BLEU-4 is `bleu`. The CoAi paper gives different figures for the two, and does not say how it computed either.
    """
    from sacrebleu.metrics import BLEU

    _check(references, outputs)
    if order not in range(1, 5):
        raise ValueError(f"BLEU's order is 1, 2, 3 or 4, not {order!r}")
    # Gaps are None: an empty string would be a reference of length 0, and lift the brevity penalty.
    streams = list(zip_longest(*([spaced(text) for text in group] for group in references)))
    scorer = BLEU(max_ngram_order=order, force=True)  # `force` only silences advice on text that looks tokenised
    score = scorer.corpus_score([spaced(output) for output in outputs], streams).score
    return min(score / 100, 1.0)  # rounding puts a perfect score just over 100


def nist(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> float:
    """NIST-5 on 13a tokens in lower case, as mteval-v13a computes it. It starts at 0 and has no fixed maximum."""
    # Not nltk's, which divides by zero on short outputs and matches one reference instead of all.
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

    _check(references, outputs)
    tokenizer = Tokenizer13a()
    groups = [[tokenizer(spaced(text).lower()).split() for text in group] for group in references]
    answers = [tokenizer(spaced(output).lower()).split() for output in outputs]
    reference_words = sum(len(tokens) for group in groups for tokens in group)
    output_words = sum(map(len, answers))
    if not reference_words or not output_words:
        return 0.0

    seen: Counter[Ngram] = Counter({(): reference_words})
    score = 0.0
    for order in _NIST_ORDERS:
        matched: Counter[Ngram] = Counter()
        produced = 0
        for group, answer in zip(groups, answers, strict=True):
            counts, allowed = ngrams(answer, order), [ngrams(tokens, order) for tokens in group]
            for reference in allowed:
                seen.update(reference)
            for gram, count in counts.items():
                matched[gram] += min(count, max(reference[gram] for reference in allowed))
            produced += counts.total()
        information = sum(count * math.log2(seen[gram[:-1]] / seen[gram]) for gram, count in matched.items() if count)
        score += information / max(produced, 1)

    # The E2E benchmark's script counts missing references as empty ones, which softens the penalty for short
    # outputs where the number of references varies. Following it keeps the scores comparable.
    expected_words = reference_words / max(map(len, groups))
    return score * math.exp(-_NIST_BETA * math.log(min(output_words / expected_words, 1)) ** 2)


def meteor(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> float:
    """Mean of nltk's METEOR against each example's best reference, from 0 to 1.

    Words match exactly or by their English (Porter) stems. Synonyms do not, since WordNet is a download.
    """
    from nltk.stem.porter import PorterStemmer
    from nltk.translate.meteor_score import single_meteor_score

    _check(references, outputs)
    stemmer = SimpleNamespace(stem=cache(PorterStemmer().stem))  # nltk stems each word anew for every pair of texts
    no_synonyms = SimpleNamespace(synsets=lambda word: [])
    pairs = ([compared(text, output) for text in group] for group, output in zip(references, outputs, strict=True))
    return fmean(
        max(single_meteor_score(*pair, stemmer=stemmer, wordnet=no_synonyms) for pair in group) for group in pairs
    )


def rouge(references: Sequence[Sequence[str]], outputs: Sequence[str], variant: str) -> float:
    """Mean F-measure of ROUGE-1, -2 or -L against each example's best reference, without stemming, from 0 to 1."""
    # Not rouge-score's or torchmetrics': by default they drop every letter outside a to z, and the rest is short.
    _check(references, outputs)
    if variant not in ("1", "2", "L"):
        raise ValueError(f"ROUGE's variant is '1', '2' or 'L', not {variant!r}")
    return fmean(
        max(_rouge_pair(*compared(text, output), variant) for text in group)
        for group, output in zip(references, outputs, strict=True)
    )


def _rouge_pair(reference: list[str], answer: list[str], variant: str) -> float:
    if variant == "L":
        shared, total = _longest_common_subsequence(reference, answer), len(reference) + len(answer)
    else:
        wanted, given = ngrams(reference, int(variant)), ngrams(answer, int(variant))
        shared, total = (wanted & given).total(), wanted.total() + given.total()
    return 2 * shared / total if shared else 0.0


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    """Its length. A row of the usual table is one integer, with a 0 bit wherever the row steps up."""
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    row = full = (1 << len(first)) - 1
    for word in second:
        hits = row & places.get(word, 0)
        row = ((row + hits) | (row - hits)) & full
    return len(first) - row.bit_count()


def cider(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> float:
    """CIDEr-D, from 0 to 10. An n-gram weighs by its rarity among these examples, so a lone example scores 0."""
    # pycocoevalcap's formula; the package itself is 101 MB and tokenises in Java.
    _check(references, outputs)
    tokens = _told_apart({*outputs, *(text for group in references for text in group)}, outputs)
    groups = [[tokens[text] for text in group] for group in references]
    answers = [tokens[output] for output in outputs]
    return 10 * fmean(_cider_order(groups, answers, order) for order in _CIDER_ORDERS)


def _told_apart(texts: set[str], outputs: Sequence[str]) -> dict[str, list[str]]:
    """Each text's words, with its signs if an output has those words and only signs tell it from some text."""
    tokens = {text: words(text) for text in texts}
    alike = defaultdict(list)
    for text, found in tokens.items():
        alike[tuple(found)].append(text)
    for said in {tuple(tokens[output]) for output in outputs}:
        signed = {text: signed_words(text) for text in alike[said]}
        if not said or len(set(map(tuple, signed.values()))) > 1:
            tokens |= signed
    return tokens


def _cider_order(groups: list[list[list[str]]], answers: list[list[str]], order: int) -> float:
    examples_with = Counter(gram for group in groups for gram in set().union(*(ngrams(t, order) for t in group)))

    def weigh(tokens: list[str]) -> dict[Ngram, float]:
        counts = ngrams(tokens, order)
        return {gram: count * math.log(len(groups) / examples_with.get(gram, 1)) for gram, count in counts.items()}

    def similarity(reference: list[str], given: dict[Ngram, float], length: int) -> float:
        wanted = weigh(reference)
        overlap = sum(min(weight, wanted[gram]) * wanted[gram] for gram, weight in given.items() if gram in wanted)
        if not overlap:
            return 0.0
        cosine = min(overlap / (math.hypot(*given.values()) * math.hypot(*wanted.values())), 1.0)
        return cosine * math.exp(-((length - len(reference)) ** 2) / (2 * _CIDER_SIGMA**2))

    return fmean(
        fmean(similarity(reference, given, len(answer)) for reference in group)
        for group, answer, given in zip(groups, answers, map(weigh, answers), strict=True)
    )
