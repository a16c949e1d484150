"""A head for a labelled reference set, which is never a task and so is never trained in the loop."""

from dataclasses import replace

import torch

from clforget.models.head import Head
from clforget.models.network import Network
from clforget.models.pretrained import Pretrained
from clforget.seeding import Stream
from clforget.tasks.task import Task

MOST_EXAMPLES = 2000
UPDATES = 300
RATE = 2e-3


def fit_head(pretrained: Pretrained, reference: Task, device: torch.device) -> Head:
    """Trained on the features of the model as it came, the same for every seed and strategy."""
    network, size = Network(pretrained, device).eval(), reference.settings.batch_size
    with Stream("reference", device=device).active():
        network.make_head(reference)
        examples = [reference.train[index] for index in torch.randperm(len(reference.train))[:MOST_EXAMPLES]]
    with torch.no_grad():
        batches = [network.collate(examples[start : start + size]) for start in range(0, len(examples), size)]
        features = torch.cat([network(replace(batch, heads=())).representation for batch in batches])
    targets = torch.cat([batch.targets for batch in batches])
    head = network.head(reference.head)
    assert head is not None
    optimizer = torch.optim.Adam(head.eval().parameters(), lr=RATE)
    with torch.enable_grad():
        for _ in range(UPDATES):
            reference.kind.losses(head(features), targets).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return head.requires_grad_(False)
