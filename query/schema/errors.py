"""Turns SQLite's errors into the API's, with the place in the statement where that can be told."""

import re

import apsw

from quorlite.nodes.temporary_files import NO_ROOM
from quorlite.protocol.errors import (
    ConstraintViolation,
    DiskFull,
    Overloaded,
    QuorliteError,
    SqlError,
    TooLarge,
)
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import folded, place_after, split, tokenize, walk
from quorlite.query.schema.introspection import PRIMARY_KEY
from quorlite.query.schema.model import Relation, Unique

# SQLite gives some errors about a name no place, and no code of their own, so the text is read.
_NAMED = re.compile(r"no such \w+: (.+)|.* has no column named (.+)", re.DOTALL)
MESSAGE_CHARACTERS = 1000
# A row's own values can cause these, unlike an interruption or a lack of memory or disk.
ROW_FAILURES = (apsw.ConstraintError, apsw.SQLError, apsw.TooBigError, UnicodeError, QuorliteError)


def lacks_room(failure: BaseException) -> bool:
    """Say whether a file could not grow. A statement writes none but temporary ones."""
    return isinstance(failure, apsw.FullError) or getattr(failure, "errno", 0) in NO_ROOM


def no_temporary_room(reason: object) -> DiskFull:
    return DiskFull(
        f"A node's TMPDIR has no room for the statement's rows: {reason}. Nothing was written."
    )


def translated(failure: BaseException, place: tuple[int, int] | None = None) -> QuorliteError:
    """Return the API's error for one of SQLite's. `place` is added to an error in the SQL."""
    code = getattr(failure, "result", 0)
    message = str(failure)[:MESSAGE_CHARACTERS]
    if code == apsw.SQLITE_NOMEM or isinstance(failure, MemoryError):
        return TooLarge(
            "The statement needs more memory than is left (sqlite_memory_bytes).",
            "sqlite_memory_bytes",
        )
    if code == apsw.SQLITE_TOOBIG or isinstance(failure, OverflowError):
        return TooLarge(
            "A value in the statement is longer than a result may be (result_bytes).",
            "result_bytes",
        )
    if lacks_room(failure):
        return no_temporary_room(message)
    if isinstance(failure, apsw.IOError | apsw.CantOpenError):
        return Overloaded(f"The node could not use a file for the statement: {message}.")
    if code in (apsw.SQLITE_CONSTRAINT, apsw.SQLITE_MISMATCH):
        extended = getattr(failure, "extendedresult", 0)
        name = apsw.mapping_extended_result_codes.get(extended) or apsw.mapping_result_codes[code]
        return ConstraintViolation(message, str(name))
    if isinstance(failure, UnicodeError):
        return SqlError("The statement made text that is not UTF-8; keep such bytes as a blob.")
    return SqlError(message, place)


def unique_failure(relation: Relation, unique: Unique) -> ConstraintViolation:
    """Give the error that SQLite gives for a second holder of a unique value."""
    code = f"SQLITE_CONSTRAINT_{'PRIMARYKEY' if unique.name == PRIMARY_KEY else 'UNIQUE'}"
    return ConstraintViolation(f"UNIQUE constraint failed: {described(relation, unique)}", code)


def unique_key_failure(relation: Relation) -> ConstraintViolation:
    """Give the error that SQLite gives for a second row with the same primary key."""
    names = (f"{relation.name}.{relation.by_slot[part.slot].name}" for part in relation.key)
    return ConstraintViolation(
        f"UNIQUE constraint failed: {', '.join(names)}", "SQLITE_CONSTRAINT_UNIQUE"
    )


def described(relation: Relation, unique: Unique) -> str:
    """Name a unique constraint as SQLite does: by its columns, unless it has an expression."""
    fields = [relation.by_slot[part.slot] for part in unique.parts]
    for term in split(tokenize(unique.terms)):
        if len(term) > 1 or term[0].name not in relation.by_name:
            return f"index '{unique.name}'"
        fields.append(relation.by_name[term[0].name])
    return ", ".join(f"{relation.name}.{field.name}" for field in fields)


def place_of(
    failure: BaseException | None, statement: Statement, exact: bool = True
) -> tuple[int, int] | None:
    """Say where SQLite's error is. Its own offset is `exact` only in the statement's own text."""
    encoded = getattr(failure, "error_offset", -1) if exact else -1
    if encoded >= 0:
        before = statement.text.encode()[:encoded].decode()
    elif (offset := _offset(str(failure), statement)) is not None:
        before = statement.text[:offset]
    else:
        return None
    return place_after(before)


def _offset(message: str, statement: Statement) -> int | None:
    """Find an error's place from its message, for the errors that SQLite gives no offset."""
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
