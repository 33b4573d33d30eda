"""What a reader must be told about a file."""

from dataclasses import dataclass

FORMATS_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
DEFAULT_ENCODING = "utf-8-sig"


@dataclass(frozen=True)
class FileLayout:
    format: str
    encoding: str = DEFAULT_ENCODING
    delimiter: str | None = None
    skip_lines: int = 0
