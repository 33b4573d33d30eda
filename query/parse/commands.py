"""Has SQLite read the statements that name no table: PRAGMA, VACUUM, and those on savepoints.

Each is compiled on an empty database, whose authorizer hears its parts and lets it do nothing.
"""

from contextlib import closing
from dataclasses import dataclass, replace

import apsw

from quorlite.protocol import limits
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query.parse.tokens import Tokens, folded, place_after, unquoted, words

SAVEPOINT_VERBS = ("SAVEPOINT", "RELEASE", "ROLLBACK")
COMMANDS = (*SAVEPOINT_VERBS, "PRAGMA", "VACUUM")
# These are fields of the schema, and those of the connection's settings.
STORED_PRAGMAS = ("user_version", "application_id")
# These read tables, and their value says which.
CHECKING_PRAGMAS = ("integrity_check", "quick_check")
# These are in milliseconds, and a connection's other settings are on or off.
TIMEOUT_PRAGMAS = ("busy_timeout", "statement_timeout")
CONNECTION_PRAGMAS = (
    *TIMEOUT_PRAGMAS,
    "defer_foreign_keys",
    "foreign_keys",
    "legacy_alter_table",
    "query_only",
    "recursive_triggers",
)


@dataclass(frozen=True, slots=True)
class Command:
    """Holds a statement's verb, the savepoint or PRAGMA that it names, and any value."""

    verb: str
    name: str = ""
    value: str | None = None
    # A PRAGMA or a VACUUM may name a database.
    database: str | None = None

    @property
    def writes(self) -> bool:
        return self.value is not None and self.name in STORED_PRAGMAS

    @property
    def reads(self) -> bool:
        """Say whether it may read the database, and so needs a snapshot."""
        sets = self.value is not None and self.name in CONNECTION_PRAGMAS
        return self.verb == "PRAGMA" and not sets


def command_in(text: str, tokens: Tokens) -> Command:
    """Read a statement whose verb is one of `COMMANDS`, or raise SQLite's error for it."""
    verb = tokens[0].word
    found = [Command(verb)]
    if verb == "VACUUM" and "INTO" in words(tokens):
        raise Unsupported(
            "VACUUM INTO is not supported: a statement cannot reach a node's files. Use "
            "`quorlite backup` or `quorlite export`."
        )
    database = None
    is_qualified = verb == "PRAGMA" and words(tokens[2:3]) == (".",)
    if is_qualified or (verb == "VACUUM" and len(tokens) == 2 and not tokens[1].keyword):
        database, start, end = unquoted(tokens[1]), tokens[1].start, tokens[1 + is_qualified].end
        text = text[:start] + " " * (end - start) + text[end:]

    def hear(action: int, first: str | None, second: str | None, *_: object) -> int:
        if action == apsw.SQLITE_PRAGMA:
            found.append(Command(verb, folded(first or ""), second))
        elif action == apsw.SQLITE_SAVEPOINT:
            found.append(Command(verb, second or ""))
        # A PRAGMA would otherwise act as it is compiled, and some act on the whole process.
        return apsw.SQLITE_IGNORE

    with closing(apsw.Connection(":memory:", statementcachesize=0)) as connection:
        connection.set_authorizer(hear)
        try:
            connection.execute(text, explain=1).fetchall()
        except apsw.SQLError as failure:
            offset = getattr(failure, "error_offset", -1)
            place = place_after(text.encode()[:offset].decode()) if offset >= 0 else None
            raise SqlError(str(failure)[: limits.SHOWN_SQL_CHARACTERS], place) from None
    return replace(found[-1], database=database)
