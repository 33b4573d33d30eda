"""SQLite's errors as the API's, with the place in the statement where that can be told."""

import re

import apsw

from quorlite.protocol.errors import (
    ConstraintViolation,
    Overloaded,
    QuorliteError,
    SqlError,
    TooLarge,
)
from quorlite.query.statement import Statement
from quorlite.query.tokens import folded, walk

# SQLite gives no place for some errors about a name.
_NAMED = re.compile(r"no such \w+: (.+)|.* has no column named (.+)", re.DOTALL)
MESSAGE_CHARACTERS = 1000


def translated(failure: BaseException, place: str = "") -> QuorliteError:
    code = getattr(failure, "result", 0)
    message = str(failure)[:MESSAGE_CHARACTERS]
    if isinstance(failure, MemoryError) or message == "out of memory":
        return TooLarge("The statement needs more memory than is left (sqlite_memory_bytes).")
    if code == apsw.SQLITE_TOOBIG or isinstance(failure, OverflowError):
        return TooLarge("A value in the statement is longer than a result may be (result_bytes).")
    if code in (apsw.SQLITE_FULL, apsw.SQLITE_IOERR, apsw.SQLITE_CANTOPEN):
        return Overloaded(f"The node has no room for the statement's temporary rows: {message}.")
    if code in (apsw.SQLITE_CONSTRAINT, apsw.SQLITE_MISMATCH):
        return ConstraintViolation(message)
    if isinstance(failure, UnicodeError):
        return SqlError("The statement made text that is not UTF-8; keep such bytes as a blob.")
    return SqlError(message + place)


def place_of(failure: BaseException | None, statement: Statement, exact: bool = True) -> str:
    """Say where SQLite's error is. Its own offset is `exact` only in the statement's own text."""
    encoded = getattr(failure, "error_offset", -1) if exact else -1
    if encoded >= 0:
        before = statement.text.encode()[:encoded].decode()
    elif (offset := _offset(str(failure), statement)) is not None:
        before = statement.text[:offset]
    else:
        return ""
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    return f" (line {line}, column {column})"


def _offset(message: str, statement: Statement) -> int | None:
    text = statement.text
    if message == "incomplete input":
        return len(text.rstrip())
    if named := _NAMED.fullmatch(message):
        name = folded(named[named.lastindex or 1])
        for token in walk(statement.tokens):
            spelled = folded(text[token.start : token.start + len(name)])
            if token.name == name or ("." in name and spelled == name):
                return token.start
    return None
