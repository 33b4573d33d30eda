"""Measures how a long statement advances, for those who watch it and for its time limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from quorlite.protocol import limits
from quorlite.protocol.answers.data import StatementProgress


@dataclass(eq=False, slots=True)
class Phase:
    """Counts the rows of one part of a statement's work. A worker's thread may do the counting."""

    progress: "ProgressMeter"
    name: str
    total: int | None
    rows: int = 0

    def advance(self, rows: int) -> None:
        """Count more rows as done, which earns the statement more time."""
        self.rows += rows
        self.progress.note_moved(rows * limits.ADVANCING_ROW_BYTES)


class ProgressMeter:
    """Holds the phases that a statement is in, and how much it has done lately."""

    def __init__(self) -> None:
        self._phases: list[Phase] = []
        self._moved = self._fetched = 0

    @contextmanager
    def phase(self, name: str, total: int | None = None) -> Iterator[Phase]:
        """Name the work of a block. Of phases that are nested, the outermost is shown."""
        self._phases.append(phase := Phase(self, name, total))
        try:
            yield phase
        finally:
            self._phases.remove(phase)

    def shown(self) -> StatementProgress | None:
        if not self._phases:
            return None
        phase = self._phases[0]
        # A total may be an estimate, and a table may grow.
        total = None if phase.total is None else max(phase.total, phase.rows)
        return StatementProgress(phase.name, phase.rows, total)

    def note_moved(self, size: int) -> None:
        self._moved += size

    def note_fetched(self, size: int, most: int) -> None:
        """Count rows that a replica has read, or that have been loaded into a scratch database.

        A join can make rows without end, so they count only up to `most` bytes.
        """
        self._fetched += size
        if self._fetched <= most:
            self.note_moved(size)

    def earns_more_time(self, seconds: float) -> bool:
        """Say whether it has done enough in so many seconds, since this was last asked."""
        moved, self._moved = self._moved, 0
        return moved >= limits.ADVANCING_BYTES_PER_SECOND * seconds
