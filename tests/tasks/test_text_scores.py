import math
import random
import subprocess
import sys
from functools import partial
from statistics import fmean
from types import SimpleNamespace

import pytest
import sacrebleu
from nltk.translate.bleu_score import corpus_bleu
from nltk.translate.nist_score import corpus_nist
from rouge_score.rouge_scorer import RougeScorer

from clforget.tasks.metrics.ngrams import words
from clforget.tasks.metrics.text_scores import bleu, bleu_n, cider, exact_match, meteor, nist, rouge

SCORES = {
    "exact_match": exact_match,
    "bleu": bleu,
    **{f"bleu_{order}": partial(bleu_n, order=order) for order in (1, 2, 3, 4)},
    "nist": nist,
    "meteor": meteor,
    **{f"rouge_{variant}": partial(rouge, variant=variant) for variant in "12L"},
    "cider": cider,
}
HIGHEST = {"nist": math.inf, "cider": 10}
each_score = pytest.mark.parametrize("name", SCORES)

REFERENCES = [
    [
        "The ferry leaves the north pier at 9, and it returns by noon.",
        "At 9 the ferry leaves the north pier.",
        "A morning ferry sails from the pier on the north side.",
    ],
    ["Heavy rain closed the mountain road for two days."],
    ["The baker sells rye bread at the market.", "Rye bread is sold at the market by the baker."],
    ["Our library is closed on Mondays.", "The library doesn't open on Mondays!"],
]
OUTPUTS = [
    "The ferry leaves the pier at 9, and returns by noon.",
    "Rain closed the road the road the road.",
    "The baker sells rye bread at the old market every day of the week.",
    "Closed",
]


def corpus(seed, most_references=4, lengths=(0, 12)):
    """Few distinct words, so that repeats and long matches are common."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(["oak", "elm", "ash", "fir"], [8, 4, 2, 1], k=rng.randint(*lengths)))

    return [[text() for _ in range(rng.randint(1, most_references))] for _ in range(8)], [text() for _ in range(8)]


def split(references, outputs):
    return [[text.split() for text in group] for group in references], [text.split() for text in outputs]


def test_exact_match_strips_keeps_case_and_takes_any_reference():
    assert exact_match([["no", " yes\n"], ["Yes"], ["a b"], ["yes sir"]], ["yes ", "yes", "a  b", "yes"]) == 1 / 4


def test_bleu_is_sacrebleus():
    streams = [[group[at] if at < len(group) else None for group in REFERENCES] for at in range(3)]
    assert bleu(REFERENCES, OUTPUTS) == pytest.approx(sacrebleu.corpus_bleu(OUTPUTS, streams).score / 100)


def test_bleu_of_chinese_is_sacrebleus_for_chinese():
    reference, output = "渡轮早上9点离开码头，中午返回。", "渡轮9点离开码头，下午返回。"
    expected = sacrebleu.corpus_bleu([output], [[reference]], tokenize="zh").score / 100
    assert bleu([[reference]], [output]) == pytest.approx(expected)


def test_a_missing_reference_does_not_lift_the_brevity_penalty():
    assert bleu_n([["a b c d e"], ["f", "g"]], ["a", "f"], 1) == pytest.approx(math.exp(1 - 6 / 2))


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_bleu_n_against_nltk(order):
    for seed in range(5):
        references, outputs = corpus(seed, lengths=(6, 20))
        expected = corpus_bleu(*split(references, outputs), weights=[1 / order] * order)
        assert bleu_n(references, outputs, order) == pytest.approx(expected)


def test_nist_against_nltk_which_is_right_for_one_reference():
    for seed in range(10):
        references, outputs = corpus(seed, most_references=1)
        assert nist(references, outputs) == pytest.approx(corpus_nist(*split(references, outputs), n=5))


@pytest.mark.parametrize(
    ("references", "outputs", "by_hand"),
    [
        # Of 4 reference words, a carries 1 bit, b and c 2 each; "a b" carries 1 and "c a" is no match.
        ([["a b", "a c"]], ["C a b"], (2 + 1 + 2) / 3 + 1 / 2),
        # a counts once, the most that any one reference has.
        ([["a b", "a c"]], ["a a"], 1 / 2),
        # Two thirds of the length halves the score.
        ([["a b c"]], ["a b"], math.log2(3) / 2),
        # 3 words are expected: 6 over the most references of any example. The examples' means would add up to 4.
        ([["a b", "c d"], ["e f"]], ["a", "e"], math.log2(6) / 2),
        # 13a makes a token of the full stop.
        ([["a."]], ["b ."], 1 / 2),
    ],
)
def test_nist_against_cases_worked_by_hand(references, outputs, by_hand):
    assert nist(references, outputs) == pytest.approx(by_hand)


@pytest.mark.parametrize(
    ("reference", "output", "precision", "recall", "chunks_per_match"),
    [
        ("boats leave at dawn", "Boats leave at dawn.", 1, 1, 1 / 4),
        ("boats leave at dawn", "at dawn boats leave", 1, 1, 2 / 4),
        ("the boats are leaving at dawn", "the boat leaves", 1, 3 / 6, 2 / 3),
        ("a big car", "a large automobile too", 1 / 4, 1 / 3, 1),  # synonyms do not match
    ],
)
def test_meteor_against_cases_worked_by_hand(reference, output, precision, recall, chunks_per_match):
    by_hand = 10 * precision * recall / (9 * precision + recall) * (1 - chunks_per_match**3 / 2)
    assert meteor([[reference]], [output]) == pytest.approx(by_hand)
    assert meteor([["unrelated", reference], ["missed"]], [output, ""]) == pytest.approx(by_hand / 2)


@pytest.mark.parametrize("variant", "12L")
def test_rouge_against_rouge_score(variant):
    key = f"rouge{variant}"
    scorer = RougeScorer([key])
    for references, outputs in [(REFERENCES, OUTPUTS), corpus(0, lengths=(60, 90)), *map(corpus, range(10))]:
        expected = fmean(scorer.score_multi(*pair)[key].fmeasure for pair in zip(references, outputs, strict=True))
        assert rouge(references, outputs, variant) == pytest.approx(expected)


@pytest.mark.parametrize("variant", "12L")
def test_rouge_of_cyrillic_against_rouge_score_told_to_keep_it(variant):
    key, reference, output = f"rouge{variant}", "паром уходит от причала утром", "утром паром уходит в море"
    expected = RougeScorer([key], tokenizer=SimpleNamespace(tokenize=str.split)).score(reference, output)[key]
    assert rouge([[reference]], [output], variant) == pytest.approx(expected.fmeasure)


DIFFERING_IN_SIGNS = [
    ("-1", "1"),
    ("+", "-"),
    ("C++", "C#"),
    ("A-", "A"),
    ("age < 9", "age > 9"),
    ("x != y", "x = y"),
    ("(a + b) * c", "a + b * c"),
    ("1.5", "1/5"),
    (".5", "5"),
    ("?", "!"),
    ("good 👍", "good 👎"),
]


@pytest.mark.parametrize("name", ["rouge_1", "rouge_L", "meteor", "cider", "bleu_1"])
def test_an_answer_with_another_sign_scores_less_than_an_equal_one(name):
    for right, wrong in [*DIFFERING_IN_SIGNS, *(pair[::-1] for pair in DIFFERING_IN_SIGNS)]:
        references = [[right], ["something else"]]
        best, worse = (SCORES[name](references, [output, "something else"]) for output in (right, wrong))
        assert worse < best, (right, wrong)
        assert name in ("meteor", "cider") or best == pytest.approx(1)


def test_signs_in_rouge_against_cases_worked_by_hand():
    assert rouge([["-1"]], ["1"], "L") == 0
    assert rouge([["−1"]], ["-1"], "L") == 1
    assert rouge([["age < 9"]], ["age > 9"], "L") == pytest.approx(2 / 3)
    assert rouge([["a b < c"]], ["a b > c"], "2") == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("reference", "output"),
    [
        ("A well-kept inn, “The Mill”.", "a well kept inn — the Mill"),
        ("Meals cost £20-25 (5% off).", "Meals cost 20 to 25, with 5% off"),
    ],
)
def test_the_punctuation_of_prose_leaves_rouge_as_published(reference, output):
    expected = RougeScorer(["rougeL"]).score(reference, output)["rougeL"].fmeasure
    assert rouge([[reference]], [output], "L") == pytest.approx(expected)


# From Cider().compute_score of pycocoevalcap 1.2, given these texts in lower case with spaces for punctuation.
@pytest.mark.parametrize(
    ("references", "outputs", "pinned"),
    [
        (REFERENCES, OUTPUTS, 1.908279528),
        (REFERENCES, ["", *OUTPUTS[1:]], 1.08081565),
        (REFERENCES, [group[0] for group in REFERENCES], 6.891724059),
        (REFERENCES[:1], OUTPUTS[:1], 0.0),
    ],
)
def test_cider_against_pycocoevalcap(references, outputs, pinned):
    assert cider(references, outputs) == pytest.approx(pinned)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well-kept, isn't_it? £20", "well kept isn t it 20"),
        ("«Știință» și țară", "știință și țară"),
        ("s\u0326i", "și"),
        ("ΟΔΟΣ, Ёлка!", "οδος ёлка"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया"),
        ("我用GPU。コーヒー", "我 用 gpu コ ー ヒ ー"),
        ("น้ำดี", "น้ ำ ดี"),
    ],
)
def test_words_of_any_script(text, expected):
    assert words(text) == expected.split()


@each_score
@pytest.mark.parametrize(
    ("letters", "gap"), [("абвгдежзик", " "), ("αβγδεζηθικ", " "), ("ăâîșțéèêëç", " "), ("山水火木金土日月人口", "")]
)
def test_every_script_scores_as_latin_does(name, letters, gap):
    def score(alphabet, gap):
        def spell(digits):
            return gap.join(alphabet[int(digit)] for digit in digits)

        references = [[spell("012345"), spell("0126")], [spell("56789")]]
        return SCORES[name](references, [spell("012375"), spell("56789")])

    assert score(letters, gap) == pytest.approx(score("abcdefghij", " "))
    assert score(letters, gap) > 0


@each_score
@pytest.mark.filterwarnings("error")
def test_a_collapsed_model_is_scored_quietly(name, caplog):
    score = SCORES[name]
    assert score(REFERENCES, ["", " ", "\n", ""]) == 0
    assert score([["a b c d"]], [""]) == 0
    for references, outputs in [
        (REFERENCES, ["the"] * 4),
        (REFERENCES, ["?!"] * 4),
        ([["yes"]], ["yes"]),
        ([[""]], [""]),
        ([[""]], ["word"]),
        ([["so ."]] * 100, ["so ."] * 100),  # sacrebleu warns from 100 lines that end so
    ]:
        result = score(references, outputs)
        assert type(result) is float
        assert math.isfinite(result)
    assert not caplog.records


@each_score
def test_scores_stay_in_range_and_ignore_the_order_of_examples_and_references(name):
    for seed in range(10):
        references, outputs = corpus(seed)
        result = SCORES[name](references, outputs)
        assert 0 <= result <= HIGHEST.get(name, 1)
        assert SCORES[name]([group[::-1] for group in references[::-1]], outputs[::-1]) == pytest.approx(result)


@each_score
def test_copying_the_only_reference_scores_best(name):
    for seed in range(5):
        references, outputs = corpus(seed, most_references=1, lengths=(8, 12))
        best = SCORES[name](references, [group[0] for group in references])
        assert SCORES[name](references, outputs) < best <= HIGHEST.get(name, 1)
        if name not in ("nist", "meteor", "cider"):
            assert best == pytest.approx(1)


@each_score
@pytest.mark.parametrize(
    ("references", "outputs", "message"),
    [
        ([["a"]], ["a", "b"], "2 outputs"),
        ([], [], "no outputs"),
        ([[]], ["a"], "one or more references"),
        (["flat"], ["flat"], "one or more references"),
    ],
)
def test_misshapen_input_is_refused(name, references, outputs, message):
    with pytest.raises(ValueError, match=message):
        SCORES[name](references, outputs)


def test_unknown_orders_and_variants_are_refused():
    with pytest.raises(ValueError, match="not 0"):
        bleu_n(REFERENCES, OUTPUTS, 0)
    with pytest.raises(ValueError, match="not 'Lsum'"):
        rouge(REFERENCES, OUTPUTS, "Lsum")


def test_importing_the_scores_loads_no_library():
    # The package's own __init__ is stood in for, since it loads torch for the kinds of task.
    code = (
        "import sys, types, clforget\n"
        "tasks = sys.modules['clforget.tasks'] = types.ModuleType('clforget.tasks')\n"
        "tasks.__path__ = [clforget.__path__[0] + '/tasks']\n"
        "import clforget.tasks.metrics.text_scores\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "clforget.tasks.metrics.text_scores" in loaded
    assert not {"nltk", "regex", "sacrebleu", "avalanche", "mlflow", "datasets", "pydantic"} & set(loaded)
