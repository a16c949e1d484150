"""Pages that are one file each, and load nothing. Whatever is put into them is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from clforget.tracking.atomic_io import write_text

_PAGES = Environment(
    loader=PackageLoader(__package__, "pages"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, **content: Any) -> Path:
    """From the template of the same name."""
    return write_text(path, _PAGES.get_template(path.name).render(content))
