"""Writes a node's log to standard error, as JSON lines or as text for a terminal.

A record's fields are what its caller gave as `extra`. Either format escapes users' text, so
that none can start a line or drive a terminal.
"""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from types import TracebackType
from typing import Any

from quorlite.protocol.errors import StartupError

FORMAT_VARIABLE = "QUORLITE_LOG_FORMAT"

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonLines(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def __init__(self, node: str) -> None:
        super().__init__()
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self._entry(record), default=str)

    def _entry(self, record: logging.LogRecord) -> dict[str, Any]:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": moment.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "node": self._node,
            "message": record.getMessage(),
        }
        for name, value in vars(record).items():
            if name not in _BUILT_IN and value is not None:
                entry.setdefault(name, value)
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return entry


class Text(JsonLines):
    """Formats each log record as one line for a person to read."""

    def format(self, record: logging.LogRecord) -> str:
        entry = self._entry(record)
        traceback = entry.pop("traceback", "")
        words = [entry.pop(name) for name in ("time", "level", "node", "message")]
        for name, value in entry.items():
            words.append(f"{name}={json.dumps(value, ensure_ascii=False, default=str)}")
        lines = [" ".join(words), *(f"  | {line}" for line in traceback.splitlines())]
        return "\n".join(map(_escaped, lines))


def _escaped(line: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


_FORMATS = {"json": JsonLines, "text": Text}


def start_logging(node: str) -> None:
    name = os.environ.get(FORMAT_VARIABLE) or ("text" if sys.stderr.isatty() else "json")
    if name not in _FORMATS:
        raise StartupError(f"{FORMAT_VARIABLE} is {name!r}; set it to json or text.")
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATS[name](node))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = _log_crash


def _log_crash(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    logging.getLogger("quorlite").critical(
        "the node hit a bug and stopped: %r", error, exc_info=(kind, error, traceback)
    )
