"""How a comparison joins `compare.py`.

A module that is named in `compare.MODULES` has a list, `MEASURES`:

    SECONDS = Row("import of a million rows", "s", at_most=0.6)

    def ours(trial: Trial) -> Figures:
        ...  # start, load, time, check the answers, stop
        return {SECONDS: elapsed}

    MEASURES = [Measure("import", "sqlite-utils", [SECONDS], ours, theirs)]

Each side is called once a round, never while the other runs, and gives a figure for every row. It
raises `WrongAnswer` if a check fails. A measure whose `theirs` is None is only reported.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


class WrongAnswer(Exception):
    pass


@dataclass(frozen=True)
class Row:
    """The target, if there is one, bounds Quorlite's figure divided by the peer's."""

    label: str
    unit: str
    at_least: float | None = None
    at_most: float | None = None


Figures = Mapping[Row, float]


@dataclass(frozen=True)
class Trial:
    """One side's turn in one round."""

    round: int
    # How long to keep up a load that has no natural end.
    seconds: int
    # Shared by both sides and all rounds of a measure, for inputs that are slow to make.
    directory: Path
    # A side may note here what its servers spent on each operation.
    cpu_microseconds: dict[Row, float] = field(default_factory=dict)


Side = Callable[[Trial], Figures]


@dataclass(frozen=True)
class Measure:
    # What selects it on the command line.
    name: str
    peer: str
    rows: Sequence[Row]
    ours: Side
    theirs: Side | None
    # Programs that must be installed, by name or by path.
    programs: Sequence[str] = ()
    # The best that Quorlite's design could do, where the skeleton cannot show it.
    floor: Side | None = None
