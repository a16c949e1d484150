"""Whether a run's model could be exported, as far as that shows without trying."""

from clforget.training.learner import Learner


def export_obstacle(learner: Learner) -> str | None:
    """Why not, as the end of "It cannot be exported: …"."""
    if not hasattr(learner.network.pretrained.backbone, "save_pretrained"):
        return "it trained an nn.Module, and only a transformers model can be exported"
    if not learner.run.mergeable:
        return "its adapters are not linear and cannot be merged"
    if not learner.network.has_stock_heads:
        return "it replaces the model's heads with its own"
    return None
