"""What the model wrote for the same prompts before and after each task, side by side."""

from importlib import resources
from pathlib import Path

from jinja2 import Template

from clforget.tracking.files import replacing
from clforget.tracking.results import Results


def write_samples(results: Results, path: Path) -> Path:
    page = Template(resources.files(__package__).joinpath("samples.html").read_text(encoding="utf-8"), autoescape=True)
    with replacing(path) as temporary:
        temporary.write_text(page.render(results=results), encoding="utf-8")
    return path
