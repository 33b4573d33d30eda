"""What every file reader yields, and how it fails."""

from dataclasses import dataclass
from typing import Any

from quorlite.protocol.limits import MIB

# No cluster can be set to take a larger value. This keeps an unclosed quote from filling memory.
ROW_CHARACTERS = 64 * MIB


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    """Where the row starts in its file, counting from 1."""
    fields: dict[str, Any]
    json: str
    """The row as one JSON object, with its numbers as the file spells them."""


class BadFile(Exception):
    """The file cannot be read without guessing or losing something."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
