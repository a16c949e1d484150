"""Starting points that work as they are."""

import csv
from importlib import resources
from pathlib import Path
from string import Template

from clforget.errors import UserError, within

#: Each file of a new plugin, and its template.
PLUGIN_FILES = {
    "pyproject.toml": "plugin-pyproject.txt",
    "README.md": "plugin-readme.txt",
    "clforget_$name.py": "plugin-module.txt",
    "tests/test_$name.py": "plugin-tests.txt",
}


def new_scenario(name: str) -> Path:
    """Write a scenario to `NAME.yaml`, and return its path."""
    path = Path(name if name.lower().endswith((".yaml", ".yml")) else f"{name}.yaml")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_template("scenario.yaml"))
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Choose another name.") from None
    return path


def new_data() -> list[Path]:
    """Write the tutorial's CSV files: three months of a shop's made-up messages, and a golden set of all its queues."""
    from clforget.data.built_in_texts import tickets_by_month

    files = {Path(f"{name}.csv"): rows for name, rows in tickets_by_month().items()}
    if taken := [str(path) for path in files if path.exists()]:
        raise UserError(f"this folder already has {', '.join(taken)}. Nothing was written; use an empty folder.")
    for path, rows in files.items():
        try:
            with path.open("x", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *rows])
        except OSError as error:
            raise UserError(f"{path} cannot be written: {error.strerror}.") from None
    return list(files)


def new_plugin(name: str) -> Path:
    """Write a package to the folder `NAME`, with a strategy of that name and its tests, and return the folder."""
    from clforget.plugin_system.plugin_checks import check_name
    from clforget.plugin_system.registry import Registry

    with within("the new plugin"):
        check_name(name)
        # The loop's own term is logged as loss/task, our own packages are clforget_NAME, and pip wants no last _.
        if name in (*Registry().strategies, "task", "plugins", "scenarios") or name.endswith("_"):
            raise UserError(f"the name {name!r} is taken, or cannot name a package. Choose another.")
    title = name.title().replace("_", "")
    words = {"name": name, "Name": f"{title}Strategy", "package": f"clforget-{name.replace('_', '-')}"}
    folder = Path(name)
    try:
        folder.mkdir()
        (folder / "tests").mkdir()
        for file, template in PLUGIN_FILES.items():
            content = Template(_template(template)).substitute(words)
            (folder / Template(file).substitute(words)).write_text(content, encoding="utf-8")
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}. Choose another name.") from None
    return folder


def _template(name: str) -> str:
    return resources.files("clforget").joinpath("templates", name).read_text(encoding="utf-8")
