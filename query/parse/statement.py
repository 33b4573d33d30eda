"""Parses what can be told of a statement without a schema: its verb, parameters and extensions.

SQLite is given the user's own text. The few words that it does not know (FOR UPDATE, EXPLAIN
ANALYZE, MATERIALIZED, placement options) and TEMP are blanked out, so that every other one keeps
its place.
"""

import re
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache
from typing import Literal

from quorlite.protocol.errors import BadRequest, SqlError, Unsupported
from quorlite.protocol.sql_lexer import Numbering
from quorlite.query.parse.attachments import DatabaseCommand, database_command_in
from quorlite.query.parse.commands import (
    CHECKING_PRAGMAS,
    COMMANDS,
    STORED_PRAGMAS,
    Command,
    command_in,
)
from quorlite.query.parse.table_names import subject_of
from quorlite.query.parse.tokens import (
    Kind,
    Token,
    Tokens,
    find,
    folded,
    is_query,
    split,
    tokenize,
    walk,
    words,
)

QUERIES = ("SELECT", "VALUES")
WRITES = ("INSERT", "REPLACE", "UPDATE", "DELETE")
DEFINITIONS = ("CREATE", "DROP", "ALTER", "ANALYZE", "REINDEX")

_OWN_TRANSACTION = "begin and end transactions through /v1/txns, the client or the shell"
_REFUSED_VERBS = {
    "BEGIN": _OWN_TRANSACTION,
    "COMMIT": _OWN_TRANSACTION,
    "END": _OWN_TRANSACTION,
    "REFRESH": "a materialized view is always up to date",
}
_STATISTICS_TABLES = ("sqlite_stat1", "sqlite_stat4")
# This is as many as any common build of SQLite takes.
MOST_PARAMETERS = 250_000


_LOCKING_WORDS = {("FOR", word) for word in ("UPDATE", "SHARE", "NO", "KEY")}
_TRIGGER = re.compile(r"(EXPLAIN (QUERY PLAN )?)?CREATE (TEMP |TEMPORARY )?TRIGGER\b")
_TEMPORARY = re.compile(r"CREATE TEMP(ORARY)? (TABLE|VIEW|TRIGGER)")
_SETS_OPTIONS = re.compile(r"ALTER TABLE (\w+ \. )?\w+ SET group")
_MAY_LOCK = re.compile(r"\bFOR\b", re.IGNORECASE)


class LockWait(Enum):
    """Says what a FOR UPDATE does about a row that is locked, by the words that follow it."""

    WAIT = ()
    NOWAIT = ("NOWAIT",)
    SKIP_LOCKED = ("SKIP", "LOCKED")


@dataclass(frozen=True)
class LockingClause:
    """Holds a FOR UPDATE, with the query that it ended."""

    query: Tokens
    wait: LockWait
    # An OF names these of its tables.
    only: tuple[str, ...] = ()


@dataclass(eq=False, slots=True)
class Statement:
    """Holds one statement's text and tokens, with Quorlite's own extensions taken out as fields."""

    text: str
    tokens: Tokens
    # This is the text before anything was blanked out.
    source: str = ""
    verb: str = ""
    # This is the verb's place among the tokens, which is after any WITH clause.
    verb_place: int = 0
    explain: Literal["plan", "analyze"] | None = None
    locking: list[LockingClause] = field(default_factory=list)
    # This is true if it locks as FOR UPDATE does, though its text has none.
    locks_implicitly: bool = False
    # A dump restores SQLite's own statistics, which mean nothing here.
    sets_statistics: bool = False
    # This is true if its CREATE VIEW or DROP VIEW is of a materialized view.
    materialized: bool = False
    # This is true if it creates a temporary object.
    temporary: bool = False
    # This is true if it comes from a backup, whose rows and definitions are taken as they are.
    restoring: bool = False
    # These are the placement options of a CREATE TABLE, or of an ALTER TABLE ... SET.
    options: dict[str, Token] = field(default_factory=dict)
    # A PRAGMA, a VACUUM or a statement on a savepoint has this.
    command: Command | None = None
    # An ATTACH, a DETACH, a CREATE DATABASE or a DROP DATABASE has this.
    database_command: DatabaseCommand | None = None
    # This is true if it is about another database than `main`, whatever its connection has.
    names_database: bool = False
    # This has each parameter's name with its sign, or None for a `?`.
    parameters: list[str | None] = field(default_factory=list)

    @property
    def writes(self) -> bool:
        if self.command:
            return self.command.writes
        return not self.explain and (self.verb in WRITES or self.verb in DEFINITIONS)

    @property
    def parameter_tokens(self) -> list[Token]:
        return [token for token in walk(self.tokens) if token.kind is Kind.PARAMETER]

    @property
    def locks_exclusively(self) -> bool:
        if self.explain == "plan":
            return False
        return self.writes or bool(self.locking) or self.verb in WRITES

    @property
    def waits_for_locks(self) -> bool:
        return not self.locking or all(clause.wait is LockWait.WAIT for clause in self.locking)


def parse(text: str) -> Statement:
    """Parse exactly one statement, and refuse the kinds that Quorlite does not support."""
    if "\0" in text:
        raise SqlError("The statement has a NUL character; pass such text as a parameter.")
    every_token = tokenize(text)
    parts = _statements_in(every_token)
    if not parts:
        raise BadRequest("The SQL holds no statement.")
    tokens = parts[0]
    ends = (token.start for token in every_token if token.start >= tokens[-1].end)
    statement = Statement(text[: next(ends, len(text))], tokens, text)
    _blank(statement, every_token[: every_token.index(tokens[0])])
    _take_explain(statement)
    _find_verb(statement)
    if len(parts) > 1:
        raise BadRequest(
            "The SQL holds more than one statement, and none was run. Send each by itself."
        )
    if statement.verb in COMMANDS:
        statement.command = command_in(statement.text, statement.tokens)
        if statement.verb == "ROLLBACK" and "TO" not in words(tokens):
            raise Unsupported(f"ROLLBACK is not supported as a statement: {_OWN_TRANSACTION}.")
    if statement.verb in (*QUERIES, *WRITES) and _MAY_LOCK.search(text):
        _take_locking_clauses(statement)
    if statement.verb in ("CREATE", "DROP") and words(tokens[1:3]) == ("MATERIALIZED", "VIEW"):
        statement.materialized = True
        _blank(statement, tokens[1:2])
    if _TEMPORARY.fullmatch(" ".join(words(tokens[:3]))):
        statement.temporary = True
        _blank(statement, tokens[1:2])
    if words(statement.tokens[:2]) == ("CREATE", "TABLE"):
        _take_options(statement)
    if _SETS_OPTIONS.fullmatch(" ".join(t.keyword or t.kind.value for t in statement.tokens[:8])):
        statement.options = _options_in(statement.tokens[-1])
    if words(statement.tokens[:2]) in (("INSERT", "INTO"), ("DELETE", "FROM")):
        statement.sets_statistics = statement.tokens[:3][-1].name in _STATISTICS_TABLES
    if statement.verb not in (*QUERIES, *WRITES):
        statement.database_command = database_command_in(statement.tokens)
        statement.names_database = _names_database(statement)
    _number_parameters(statement)
    return statement


def _names_database(statement: Statement) -> bool:
    if command := statement.command:
        database = folded(command.database or "main")
        # Any scratch database can describe an empty `temp`.
        is_stored = command.name in (*STORED_PRAGMAS, *CHECKING_PRAGMAS)
        return database != "main" and (database != "temp" or is_stored)
    subject = subject_of(statement.tokens) if statement.verb == "CREATE" else None
    in_temp = subject and subject.name.database and subject.name.database.name == "temp"
    return bool(statement.temporary or in_temp or statement.database_command)


# A restore repeats one statement, which is compiled once if it stays the same object.
@lru_cache(maxsize=1)
def restoring(statement: Statement) -> Statement:
    """Return a copy of a statement that is marked as coming from a backup."""
    return replace(statement, restoring=True)


def for_update(statement: Statement) -> Statement:
    """Return a query as if it ended in FOR UPDATE. One that has its own is left as it is."""
    if statement.verb not in QUERIES or statement.explain or statement.locking:
        return statement
    clause = LockingClause(statement.tokens, LockWait.WAIT)
    return replace(statement, locking=[clause], locks_implicitly=True)


def rewritten(statement: Statement, text: str) -> Statement:
    """Parse a text that is to run in a statement's place, and have it take the same locks."""
    return for_update(parse(text)) if statement.locks_implicitly else parse(text)


def _statements_in(tokens: Tokens) -> list[Tokens]:
    """Split tokens at semicolons, other than those inside a first statement that is a trigger."""
    parts = [part for part in split(tokens, lambda token: token.word == ";") if part]
    if not parts or not _TRIGGER.match(" ".join(words(parts[0][:6]))):
        return parts
    last = next((n for n, part in enumerate(parts) if part[0].word == "END"), len(parts) - 1)
    whole = tokens[tokens.index(parts[0][0]) : tokens.index(parts[last][-1]) + 1]
    return [whole, *parts[last + 1 :]]


def blanked(text: str) -> str:
    """Return as many spaces as the text has characters, with its line breaks kept."""
    return re.sub(r"[^\n]", " ", text)


def _blank(statement: Statement, tokens: Tokens) -> None:
    """Take these tokens out of a statement, and leave every other at its line and column."""
    if tokens:
        text, start, end = statement.text, tokens[0].start, tokens[-1].end
        statement.text = text[:start] + blanked(text[start:end]) + text[end:]
        statement.tokens = [token for token in statement.tokens if not start <= token.start < end]


def _take_explain(statement: Statement) -> None:
    opening = words(statement.tokens[:3])
    if opening[0] != "EXPLAIN":
        return
    analyze = opening[1:2] == ("ANALYZE",)
    statement.explain = "analyze" if analyze else "plan"
    _blank(statement, statement.tokens[: 3 if opening[1:] == ("QUERY", "PLAN") else 1 + analyze])
    if not statement.tokens:
        raise SqlError("EXPLAIN needs a statement to explain.")


def _find_verb(statement: Statement) -> None:
    tokens = statement.tokens
    if tokens[0].word == "WITH":
        after_groups = (p for p in range(1, len(tokens)) if tokens[p - 1].kind is Kind.GROUP)
        verbs = (place for place in after_groups if tokens[place].word in (*QUERIES, *WRITES))
        statement.verb_place = next(verbs, 0)
    verb = statement.verb = tokens[statement.verb_place].word
    if verb in _REFUSED_VERBS:
        raise Unsupported(f"{verb} is not supported as a statement: {_REFUSED_VERBS[verb]}.")
    if words(tokens[:2]) == ("CREATE", "VIRTUAL"):
        raise Unsupported("CREATE VIRTUAL TABLE is not supported.")
    if statement.explain and verb in (*DEFINITIONS, *COMMANDS, "ATTACH", "DETACH", "EXPLAIN"):
        raise Unsupported(f"EXPLAIN {verb} is not supported: only queries and writes have plans.")


def _take_locking_clauses(statement: Statement) -> None:
    """Take FOR UPDATE off the end of the statement's query, and of each subquery."""
    groups = [token for token in walk(statement.tokens) if is_query(token)]
    for group in [*groups, *[None] * (statement.verb == "SELECT")]:
        tokens = group.items if group else statement.tokens
        starts = (p for p, each in enumerate(tokens) if words(tokens[p : p + 2]) in _LOCKING_WORDS)
        if (start := next(starts, None)) is None:
            continue
        query, clause = tokens[:start], tokens[start:]
        wait = next(
            (w for w in LockWait if w.value and words(clause[-len(w.value) :]) == w.value),
            LockWait.WAIT,
        )
        rest = clause[2 : len(clause) - len(wait.value)]
        if clause[1].word != "UPDATE":
            # Before a FROM these are names, as in `SELECT for share`.
            if find(query, "FROM") < start:
                raise Unsupported("The only locking clause that is supported is FOR UPDATE.")
        elif not rest or rest[0].word == "OF":
            only = tuple(name[-1].name for name in split(rest[1:]) if name)
            statement.locking.append(LockingClause(query, wait, only))
            _blank(statement, clause)
            if group:
                group.items = query


def _take_options(statement: Statement) -> None:
    tokens = statement.tokens
    for place in range(3, min(find(tokens, "AS"), len(tokens) - 1)):
        if tokens[place].word == "WITH" and tokens[place + 1].kind is Kind.GROUP:
            statement.options = _options_in(tokens[place + 1])
            _blank(statement, tokens[place : place + 2])
            return


def _options_in(group: Token) -> dict[str, Token]:
    options: dict[str, Token] = {}
    for option in split(group.items):
        if len(option) != 3 or option[1].word != "=" or option[0].name in options:
            raise SqlError("Give each table option once, as in (shard_key = 'id').")
        options[option[0].name] = option[2]
    return options


def _number_parameters(statement: Statement) -> None:
    numbering = Numbering()
    for token in walk(statement.tokens):
        if token.kind is Kind.PARAMETER:
            token.number = numbering.of(token.text)
            if not 0 < token.number <= MOST_PARAMETERS:
                raise SqlError(f"The parameter {token.text[:20]} is out of range.")
    if 0 < len(numbering.named) < numbering.highest:
        raise BadRequest("A statement takes either `?` parameters or named ones, not both.")
    statement.parameters = [*numbering.named] or [None] * numbering.highest
