"""Writing a figure to a file."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from clforget.tracking.atomic_io import replacing


def save(figure: Figure, path: Path) -> None:
    """In the format of the path's suffix. Publishers refuse the Type 3 fonts that a PDF would have by default."""
    with rc_context({"pdf.fonttype": 42}), replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
