"""Attaches to an error its place in a script."""

from typing import Self

from quorlite.cli.common.failure import describe
from quorlite.cli.shell.splitter import ScriptEntry
from quorlite.protocol.errors import SqlError


class ScriptError(Exception):
    """Reports an error together with the file and the place at which it happened."""

    def __init__(self, file: str | None, place: str, problem: str) -> None:
        super().__init__(f"{file}, {place}: {problem}" if file else f"{place}: {problem}")
        self.file = file
        self.problem = problem
        # This is the line and column of the fault itself, where those are known.
        self.position: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, error: BaseException, file: str | None, first: ScriptEntry, last: ScriptEntry
    ) -> Self:
        """Locate an error from the entries `first` to `last`, which were sent together."""
        place = None
        if isinstance(error, SqlError) and error.place:
            cause, place = describe(SqlError(error.problem)), error.place
        else:
            cause = describe(error)
        problem = " ".join([cause, *getattr(error, "__notes__", [])])
        if first.line != last.line:
            return cls(file, f"lines {first.line} to {last.line}", problem)
        if place and first is last:
            line = first.line + place[0] - 1
            column = place[1] + (first.column - 1 if line == first.line else 0)
            located = cls(file, f"line {line}, column {column}", problem)
            located.position = line, column
            return located
        column_text = f", column {first.column}" if first is last and first.column > 1 else ""
        return cls(file, f"line {first.line}{column_text}", problem)
