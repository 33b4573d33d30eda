"""SQLite's errors as the API's, with the place in the statement where that can be told."""

import re
import sqlite3
from itertools import islice

from quorlite.protocol.errors import (
    ConstraintViolation,
    Overloaded,
    QuorliteError,
    SqlError,
    TooLarge,
)
from quorlite.query.statement import Statement
from quorlite.query.tokens import Kind, folded, walk

_NEAR = re.compile(r'near "(.*)": syntax error', re.DOTALL)
_NAMED = re.compile(
    r'(?:no such \w+|ambiguous column name|unrecognized token): "?(.+?)"?(?: - should .*)?'
    r"|.* has no column named (.+)|.* function (\w+)\(\)",
    re.DOTALL,
)
# Each guess at a syntax error's place costs a parse.
MOST_GUESSES = 50
MESSAGE_CHARACTERS = 1000


def translated(failure: BaseException, place: str = "") -> QuorliteError:
    code = getattr(failure, "sqlite_errorcode", 0) & 0xFF
    message = str(failure)[:MESSAGE_CHARACTERS]
    if isinstance(failure, MemoryError):
        return TooLarge("The statement needs more memory than is left (sqlite_memory_bytes).")
    if code == sqlite3.SQLITE_TOOBIG or isinstance(failure, OverflowError):
        return TooLarge("A value in the statement is longer than a result may be (result_bytes).")
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        return Overloaded(f"The node has no room for the statement's temporary rows: {message}.")
    if code in (sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH):
        return ConstraintViolation(message)
    if "UTF-8" in message or isinstance(failure, UnicodeError):
        return SqlError("The statement made text that is not UTF-8; keep such bytes as a blob.")
    return SqlError(message + place)


def place_of(failure: BaseException, statement: Statement, connection: sqlite3.Connection) -> str:
    offset = _offset(str(failure), statement, connection)
    if offset is None:
        return ""
    before = statement.text[:offset]
    line, column = before.count("\n") + 1, offset - before.rfind("\n")
    return f" (line {line}, column {column})"


def _offset(message: str, statement: Statement, connection: sqlite3.Connection) -> int | None:
    text = statement.text
    if message == "incomplete input":
        return len(text.rstrip())
    if near := _NEAR.fullmatch(message):
        # The place is the first occurrence at which the text so far already fails in this way.
        starts = [token.start for token in walk(statement.tokens) if token.text == near[1]]
        if near[1] == ")":
            starts += [
                token.end - 1 for token in walk(statement.tokens) if token.kind is Kind.GROUP
            ]
        for start in islice(sorted(starts), MOST_GUESSES):
            if _error_of(connection, text[: start + len(near[1])]) == message:
                return start
    elif named := _NAMED.fullmatch(message):
        name = folded(named[named.lastindex or 1])
        for token in walk(statement.tokens):
            spelled = folded(text[token.start : token.start + len(name)])
            if token.name == name or ("." in name and spelled == name) or token.text == named[1]:
                return token.start
    return None


def _error_of(connection: sqlite3.Connection, text: str) -> str | None:
    try:
        # The stray character keeps a text that happens to be whole from being run.
        connection.execute(text + " \\")
    except sqlite3.Error as failure:
        return str(failure)
    return None
