"""The head that answers a labelled reference set: the model's, if it knows those labels, or else a new one."""

from dataclasses import replace

import torch

from clforget.models.base import Pretrained
from clforget.models.head import Head
from clforget.models.network import Network
from clforget.tasks.labels import match_outputs
from clforget.tasks.task import SHARED_HEAD, Task
from clforget.utils.rng import RngStream

MOST_EXAMPLES = 2000
UPDATES = 300
RATE = 2e-3


def on_shared_head(pretrained: Pretrained, reference: Task) -> Task | None:
    """Where tasks share the model's pre-trained head: the reference's rows that this head can answer."""
    head = pretrained.pretrained_head
    if head is None or head.as_in_format_1 or reference.has_task_id or reference.uses_pretrained_head:
        return None
    labels = tuple(match_outputs(reference.labels, head.labels))
    # A single label in common, such as "other", is chance.
    if not head.suits(reference.labels) or len(labels) < min(2, len(reference.labels)):
        return None
    shared = replace(reference, head=SHARED_HEAD, labels=labels)
    known = [row for row in reference.train if set(reference.kind.labels_in(row.target)).issubset(labels)]
    shared.train = [replace(row, task=shared) for row in known]
    return shared


def fit_head(pretrained: Pretrained, reference: Task, device: torch.device) -> Head:
    """Trained on the features of the base model, the same for every seed and strategy."""
    network, size = Network(pretrained, device).eval(), reference.settings.batch_size
    with RngStream("reference", device=device).active():
        network.make_head(reference)
        examples = [reference.train[index] for index in torch.randperm(len(reference.train))[:MOST_EXAMPLES]]
    with torch.no_grad():
        batches = [network.collate(examples[start : start + size]) for start in range(0, len(examples), size)]
        features = torch.cat([network(replace(batch, heads=())).read_by(reference.kind) for batch in batches])
    targets = torch.cat([reference.kind.logit_targets(batch, batch.targets) for batch in batches])
    head = network.head(reference.head)
    assert head is not None
    optimizer = torch.optim.Adam(head.eval().parameters(), lr=RATE)
    with torch.enable_grad():
        for _ in range(UPDATES):
            reference.kind.losses(head(features), targets).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return head.requires_grad_(False)
