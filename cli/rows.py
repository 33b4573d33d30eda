"""What every file reader yields, and how it fails."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quorlite.protocol.limits import MIB

# No cluster can be set to take a larger value. This keeps an unclosed quote from filling memory.
ROW_CHARACTERS = 64 * MIB

OnHeader = Callable[[int, list[str]], object]
"""Is told a header's line and its columns, which a file with no rows has too."""

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(slots=True)
class Row:
    line: int
    """Where the row starts in its file, counting from 1."""
    fields: dict[str, Any]
    source: str | None = None
    """The row's own text, if the file is JSON."""

    @property
    def json(self) -> str:
        """The row as one JSON object, with its numbers as the file spells them."""
        return self.source or _encode(self.fields)


class BadFile(Exception):
    """The file cannot be read without guessing or losing something."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line
        self.problem = problem
