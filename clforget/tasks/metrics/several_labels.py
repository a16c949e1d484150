"""Scores of the kinds whose target has several labels. Their libraries are slow to import, and so are imported late."""

from collections.abc import Sequence

import torch

Labels = Sequence[Sequence[str]]


def multi_label_f1(average: str, targets: Labels, predictions: Labels) -> float:
    """Over the labels that either names."""
    from sklearn.preprocessing import MultiLabelBinarizer
    from torchmetrics.functional.classification import binary_f1_score, multilabel_f1_score

    right, given = torch.from_numpy(MultiLabelBinarizer().fit_transform([*targets, *predictions])).chunk(2)
    if right.shape[1] < 2:  # which torchmetrics does not count as several
        return float(binary_f1_score(given, right)) if right.numel() else 0.0
    return float(multilabel_f1_score(given, right, right.shape[1], average=average))  # type: ignore[arg-type]


def entity_score(name: str, average: str, targets: Labels, predictions: Labels) -> float:
    """As in CoNLL's evaluation, an entity is right if its first word, its last word and its type all are."""
    from seqeval import metrics

    if average == "macro" and all(tag == "O" for tags in [*targets, *predictions] for tag in tags):
        return 0.0
    return getattr(metrics, name)([*map(list, targets)], [*map(list, predictions)], average=average, zero_division=0)
