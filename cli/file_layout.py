"""What a reader must be told about a file."""

import os
from dataclasses import dataclass
from pathlib import Path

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
    format: str
    encoding: str = DEFAULT_ENCODING
    delimiter: str | None = None
    skip_lines: int = 0

    @property
    def is_json(self) -> bool:
        return self.format in ("json", "jsonl")


def format_of(path: str | os.PathLike[str]) -> str | None:
    return FORMATS_BY_SUFFIX.get(Path(path).suffix.lower())
