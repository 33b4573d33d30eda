"""Holds the options that say how a file is read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from quorlite.cli.formats.numerals import Mark

FORMATS_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
DEFAULT_ENCODING = "utf-8-sig"


@dataclass(frozen=True)
class FileLayout:
    """Holds a file's format, and what the user has said about how to read it."""

    format: str
    encoding: str = DEFAULT_ENCODING
    delimiter: str | None = None
    skip_lines: int = 0
    # These two are worked out from the file unless they are given.
    quoting: Literal["csv", "none"] | None = None
    decimal: Mark | None = None
    # Decimal marks by the columns' names. They overrule `decimal`.
    column_decimals: Mapping[str, Mark] = field(default_factory=dict)
    keep_apostrophes: bool = False
    # SQL types by the columns' names.
    types: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_json(self) -> bool:
        return self.format in ("json", "jsonl")


def format_of(path: str | os.PathLike[str]) -> str | None:
    """Return the format that a file's name implies, if it implies one."""
    return FORMATS_BY_SUFFIX.get(Path(path).suffix.lower())
