"""What a repair found."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from clforget.commands.audit.findings import Finding


@dataclass(frozen=True)
class Candidate:
    """One repair. A task's finding sets it against the tuned model, and a probe's against the base model."""

    family: str
    setting: str
    findings: list[Finding]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.family, self.setting]))

    @property
    def passed(self) -> bool:
        return not any(finding.breached for finding in self.findings)

    def drop(self, role: str) -> float:
        """The mean over its tasks or its probes."""
        return fmean(finding.drop or 0.0 for finding in self.findings if finding.role == role)


@dataclass(frozen=True)
class Repair:
    """What `clforget.repair` returns: the content of `repair.json`, and the folder that it is in."""

    scenario: str
    base: str
    tuned: str
    #: On validation rows.
    candidates: list[Candidate]
    folder: Path
    #: The name of the best that passed, and where it was written. None if none passed.
    chosen: str | None = None
    model: Path | None = None
    #: On test rows: the tuned model, and the chosen one as it loads from its folder.
    tested: list[Candidate] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        if self.chosen is None:
            return "No repair keeps the tasks and the probes within their limits, so no model was written"
        missed = ", ".join(finding.name for finding in self.tested[-1].findings if finding.breached)
        return f"Wrote {self.model}: {self.chosen}" + f". On the test rows it is past the limit on {missed}" * bool(
            missed
        )


def best(candidates: list[Candidate]) -> Candidate | None:
    """Of those that pass, the one that keeps most of the tasks, and then of the probes."""
    return min(
        (own for own in candidates if own.passed), key=lambda own: (own.drop("task"), own.drop("probe")), default=None
    )
