"""Finds the databases that a query or a write uses, and rewrites it for their schema."""

from dataclasses import dataclass, replace

from quorlite.protocol.errors import Unsupported
from quorlite.query.parse.statement import WRITES, Statement, rewritten
from quorlite.query.parse.table_names import Mention, names_in_query
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.databases import DESCRIBING_PRAGMAS, LISTINGS, TEMP_LISTINGS, Databases
from quorlite.query.schema.model import SEQUENCE_TABLE
from quorlite.query.schema.renaming import MAIN, TEMP, Meaning, flat_name, renamed


@dataclass(frozen=True)
class Resolved:
    """Holds a statement as it is to run."""

    statement: Statement
    # It runs on this database's schema, or if that is None on the combined one.
    home: str | None
    used: frozenset[str]
    written: frozenset[str]
    # This is true if a name means what it does only because `main` has no such table.
    passes_main: bool


def resolve(statement: Statement, databases: Databases) -> Resolved:
    names = names_in_query(statement.tokens)
    mentions = names.mentions
    used = {database for each in mentions if (database := _database_of(each, databases))}
    may_fire = statement.verb in WRITES and databases.has_temporary_triggers
    home = None
    if len(used) <= 1 and not (may_fire or any(_needs_all(each, databases) for each in mentions)):
        home = next(iter(used), MAIN)

    def at_home(mention: Mention) -> Meaning | None:
        return Meaning(home) if home and databases.holder_of(mention.name) else None

    text = renamed(statement.source, names, at_home if home else databases.flat_meaning, "main.")
    if text != statement.source:
        statement = replace(rewritten(statement, text), restoring=statement.restoring)
    if home is None:
        mentions = [*mentions, *databases.roaming_mentions]
        statement = _with_flat_locking(statement, databases)
    holders = [(each, databases.holder_of(each.name)) for each in mentions]
    for mention, holder in holders if home is None else ():
        if mention.name.token.name == SEQUENCE_TABLE and holder not in (MAIN, None):
            raise Unsupported(
                f"Using {holder}.{SEQUENCE_TABLE} together with another database, or with a "
                "temporary trigger, is not supported."
            )
    # A name that is nowhere may have been in a database that has been dropped.
    bare = (each for each in names.mentions if not (each.name.database or each.arguments))
    is_missing = any(databases.holder_of(each.name) is None for each in bare)
    return Resolved(
        statement,
        home,
        frozenset(used),
        frozenset(holder for each, holder in holders if holder and each.role == "write"),
        is_missing
        or any(
            not each.name.database and holder not in (TEMP, MAIN, None) for each, holder in holders
        ),
    )


def _database_of(mention: Mention, databases: Databases) -> str | None:
    """Return the database that a mention uses. A function such as json_each uses none."""
    name, holder = mention.name.token.name, databases.holder_of(mention.name)
    if mention.arguments and not name.startswith("pragma_"):
        return holder if holder and databases.has(holder, name) else None
    return holder if holder or mention.name.database else MAIN


def _needs_all(mention: Mention, databases: Databases) -> bool:
    """Say whether a mention would mean something else in the schema of one database."""
    name, holder = mention.name.token.name, databases.holder_of(mention.name)
    return (
        databases.is_roaming("view", mention.name)
        or (name.startswith("pragma_") and name.removeprefix("pragma_") in DESCRIBING_PRAGMAS)
        or (holder == TEMP and name in (*LISTINGS, *TEMP_LISTINGS))
        or (holder != MAIN and name == "kv")
    )


def _with_flat_locking(statement: Statement, databases: Databases) -> Statement:
    """Have each FOR UPDATE OF cover the flat names that its tables may have been given."""
    locking = [
        replace(
            clause,
            only=tuple(
                folded(flat_name(db, name)) for name in clause.only for db in databases.places
            ),
        )
        for clause in statement.locking
    ]
    return replace(statement, locking=locking) if locking else statement
