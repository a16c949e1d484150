"""Progress, on stderr."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from clforget.errors import printable
from clforget.tasks.metrics.scores import UNIT_SCALE
from clforget.training import loop


class Reporter:
    def __init__(self, *, quiet: bool, scores: bool = True) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False)
        self._scores = scores

    def brief(self) -> "Reporter":
        """One that shows the bars, and no line for each task."""
        return Reporter(quiet=self._console.quiet, scores=False)

    @contextmanager
    def training(self, title: str) -> Iterator[loop.Progress]:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[loss]}"),
        )
        shown = self._console.is_terminal and not self._console.quiet
        with Progress(*columns, console=self._console, transient=True, disable=not shown, refresh_per_second=4) as bars:
            bar = bars.add_task(printable(title), total=None, loss="")

            def advance(done: int, planned: int, loss: float | None) -> None:
                bars.update(bar, completed=done, total=planned, loss="" if loss is None else f"loss {loss:.3f}")

            yield advance

    def scored(
        self, title: str, scores: Mapping[str, Sequence[float | None]], scales: Mapping[str, str], *, found_done: bool
    ) -> None:
        """Shows the latest of each task's and probe's `scores`, in the tables' unit."""
        listed = ", ".join(
            f"{name} {latest:.1%}" if scales[name] == UNIT_SCALE else f"{name} {latest:.3f}"
            for name, (*_, latest) in scores.items()
            if latest is not None
        )
        line = Text.assemble(
            (printable(title), "bold"), " (from its checkpoint)" if found_done else "", printable(f": {listed}")
        )
        if self._scores:
            self._console.print(line, soft_wrap=True)

    def failed(self, title: str, cause: str) -> None:
        self._console.print(
            Text.assemble((printable(title), "bold"), (" failed", "red"), printable(f": {cause}")), soft_wrap=True
        )

    def tried(self, title: str, outcome: str) -> None:
        self._console.print(Text.assemble((printable(title), "bold"), f": {outcome}"), soft_wrap=True)

    def note(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)
