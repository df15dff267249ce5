"""What the user is told of the records that did not become documents as they stood."""

from collections import Counter
from dataclasses import dataclass, field

MOST_CAUSES, MOST_PLACES = 50, 100


class BadRecord(Exception):
    """Says what is wrong with a record, and where in it. Whoever catches it knows which record."""

    def __init__(self, cause: str, part: str = "") -> None:
        super().__init__(cause, part)
        self.cause, self.part = cause, part


class LeftOut(Exception):
    """The record is sound, but is not to be learnt. The text finishes "N records ..."."""


@dataclass
class Report:
    bad: Counter[str] = field(default_factory=Counter)
    places: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    unused: set[str] = field(default_factory=set)
    uncounted: int = 0

    def add_bad(self, file: str, place: str, error: BadRecord) -> None:
        known = error.cause in self.bad or len(self.bad) < MOST_CAUSES
        cause = error.cause if known else "other causes"
        self.bad[cause] += 1
        if self.bad[cause] <= MOST_PLACES:
            places = self.places.setdefault(cause, {}).setdefault(file, [])
            places.append(f"{place} ({error.part})" if error.part else place)

    def tell(self, skip_bad: bool) -> None:
        """Without `skip_bad`, a bad record ends the command."""
        bad, total = [], self.bad.total()
        for cause, count in self.bad.items():
            files = "; ".join(f"{file}: {', '.join(x)}" for file, x in self.places[cause].items())
            more = f" and {count - MOST_PLACES} more" if count > MOST_PLACES else ""
            bad.append(f"{files}{more}: {cause}")
        if bad and not skip_bad:
            raise SystemExit("\n".join([*bad, f"{total} bad records; --skip-bad leaves them out"]))
        for why, count in self.left_out.items():
            print(f"{count} {why}")
        if bad:
            print(f"{total} bad records were left out:", *bad, sep="\n")
        if self.uncounted:
            print(f"{self.uncounted} documents have nothing to count, and serve only as prompts")
        if self.unused:
            names = ", ".join(f"{name!r:.50}" for name in sorted(self.unused)[:MOST_PLACES])
            print(f"these fields were not used: {names}")
