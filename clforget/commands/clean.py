"""`clforget clean`: freeing the disk of checkpoints that are no longer wanted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clforget.errors import UserError, unknown
from clforget.runner.resume_from import Start
from clforget.tracking.atomic_io import claimed
from clforget.tracking.checkpoints.store import INSIDE, Checkpoint, needed_to_resume
from clforget.tracking.results import FILE, Results


@dataclass(frozen=True)
class Saving:
    """Something that `clean` deletes."""

    what: str
    bytes: int
    #: What can no longer be done without it.
    cost: str


def clean(folder: str | Path, *, keep: str | Sequence[str] | None = None, delete: bool = False) -> list[Saving]:
    """Say which checkpoints a results folder can do without. Scores, predictions and reports always stay.

    Args:
        folder: the `out` of earlier runs.
        keep: the strategies whose final models stay. By default, all do.
        delete: delete them too.
    """
    out = Results.load(folder).folder
    with claimed(out):
        # A list that cannot be read stops the command, since its runs would pass for abandoned ones.
        files = [file for file in [out / FILE, *out.glob("results-*.json")] if file.exists()]
        listings = list(map(Results.load, files))
        starts = [Start.at_end_of(run, out) for listing in listings for run in listing.runs]
        wanted = _wanted(starts, [keep] if isinstance(keep, str) else keep)
        ends = [start.checkpoint for start in starts if start.checkpoint.exists()]
        bases = [Checkpoint(out, key) for key in {end.about()["pretraining"] for end in ends} - {None} if key]
        kept = {link.key: link for end in [*wanted, *bases] if end.exists() for link in needed_to_resume(end)}
        if any(listing.examples == "none" and listing.asking for listing in listings):  # each command generates anew
            kept |= {link.key: link for end in wanted if end.exists() for link in end.chain()}
        listed = {link.key: link for end in [*ends, *bases] for link in end.chain()}
        emptied = [link for key, link in listed.items() if key not in kept and link.tensor_files()]
        end_keys = {end.key for end in ends}
        finals = [link for link in emptied if link.key in end_keys]
        earlier = [link for link in emptied if link.key not in end_keys]
        stored = (Checkpoint(out, own.name) for own in out.glob("checkpoints/*"))
        unlisted = [
            own for own in stored if own.key not in listed and (own.exists() or any(own.folder.glob(f"{INSIDE}*")))
        ]
        staying, leaving = [link for link in kept.values() if not link.is_cleaned], {link.key for link in emptied}
        sizes = _freed(
            [file for link in earlier for file in link.tensor_files()],
            [file for link in finals for file in link.tensor_files()],
            [file for own in unlisted for file in own.folder.rglob("*") if file.is_file()],
        )
        sizes[0 if earlier else 1] -= sum(_to_adopt(link, leaving) for link in staying)
        dropped = dict.fromkeys(start.strategy for start in starts if start.checkpoint.key in leaving)
        described = [
            ("the weights after earlier tasks", "use --after, or change the tasks that are there"),
            (f"the final weights of {', '.join(dropped)}", "export them, resume them, or score them anew"),
            ("runs that were interrupted or replaced", "resume them. They would start again"),
        ]
        if delete:
            for link in staying:
                link.adopt(leaving)
            for link in emptied:
                link.clean()
            for own in unlisted:
                own.remove()
    groups = zip(described, sizes, (earlier, finals, unlisted), strict=True)
    return [Saving(what, max(size, 0), cost) for (what, cost), size, group in groups if group]


def _wanted(starts: Sequence[Start], keep: Sequence[str] | None) -> list[Checkpoint]:
    if keep is not None and not keep:
        raise UserError("name at least one strategy to keep, or leave keep out to keep all.")
    for strategy in keep or ():
        if not any(start.is_called(strategy) for start in starts):
            raise unknown("strategy", strategy, dict.fromkeys(start.strategy for start in starts))
    return [start.checkpoint for start in starts if keep is None or any(map(start.is_called, keep))]


def _freed(*groups: Iterable[Path]) -> list[int]:
    """A file with several names counts when the last of them goes."""
    names: Counter[tuple[int, int]] = Counter()
    sizes = [0] * len(groups)
    for number, files in enumerate(groups):
        for about in map(Path.stat, files):
            names[identity := (about.st_dev, about.st_ino)] += 1
            sizes[number] += about.st_size * (names[identity] >= about.st_nlink)
    return sizes


def _to_adopt(checkpoint: Checkpoint, leaving: set[str]) -> int:
    adopted = checkpoint.adopted()
    return sum(
        place.size for own, place in checkpoint.places().items() if place.folder in leaving and own not in adopted
    )
