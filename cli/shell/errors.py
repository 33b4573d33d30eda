"""An error together with its place in a script."""

import re
from typing import Self

from quorlite.cli.common.failure import describe
from quorlite.cli.shell.splitter import ScriptEntry

# How a node names a place within one statement.
_PLACE = re.compile(r" \(line (\d+), column (\d+)\)(?=\.\Z)")


class ScriptError(Exception):
    def __init__(self, file: str | None, place: str, problem: str) -> None:
        super().__init__(f"{file}, {place}: {problem}" if file else f"{place}: {problem}")
        self.file = file
        self.problem = problem
        # The line and column of the fault itself, where those are known.
        self.position: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, error: BaseException, file: str | None, first: ScriptEntry, last: ScriptEntry
    ) -> Self:
        """For an error from the entries `first` to `last`, which were sent together."""
        problem = " ".join([describe(error), *getattr(error, "__notes__", [])])
        if first.line != last.line:
            return cls(file, f"lines {first.line} to {last.line}", _PLACE.sub("", problem))
        found = _PLACE.search(problem)
        problem = _PLACE.sub("", problem)
        if found and first is last:
            line = first.line + int(found[1]) - 1
            column = int(found[2]) + (first.column - 1 if line == first.line else 0)
            located = cls(file, f"line {line}, column {column}", problem)
            located.position = line, column
            return located
        column_text = f", column {first.column}" if first is last and first.column > 1 else ""
        return cls(file, f"line {first.line}{column_text}", problem)
