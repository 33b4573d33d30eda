"""Reads a table's indexes from SQLite, and works out what the replicas build for each."""

from dataclasses import dataclass, replace
from typing import Any

import apsw

from quorlite.protocol.errors import SqlError
from quorlite.query.parse.definition_text import IndexText
from quorlite.query.parse.tokens import Tokens, folded, quoted, source_text
from quorlite.query.schema.model import DISABLED_COLLATION, GENERATED, Field, KeyPart

# Replicas also index tombstones and stale rows, so only functions that cannot fail will do.
_HARMLESS_FUNCTIONS = ("lower", "upper", "trim", "length")


@dataclass(frozen=True)
class Index:
    """Describes one index of a table, as the user defined it and as the replicas keep it."""

    name: str
    unique: bool
    primary: bool
    # These are its leading terms that are stored columns.
    parts: tuple[KeyPart, ...]
    # These are the terms of the replicas' index, if it gets one. That is never unique or partial.
    stored: str
    # An index that is partial, or has any other kind of term, also keeps its own SQL.
    terms: str = ""
    collations: tuple[str, ...] = ()
    where: str = ""


def indexes_of(connection: apsw.Connection, table: str, fields: list[Field]) -> list[Index]:
    listed = connection.execute(
        'SELECT l.name, "unique", origin, sql FROM pragma_index_list(?) l '
        "LEFT JOIN sqlite_master m ON m.name = l.name ORDER BY seq DESC",
        (table,),
    )
    return [_index(connection, fields, *row) for row in list(listed)]


def _index(
    connection: apsw.Connection,
    fields: list[Field],
    name: str,
    unique: int,
    origin: str,
    sql: str | None,
) -> Index:
    terms: list[Any] = connection.execute(
        'SELECT cid, "desc", upper(coll) FROM pragma_index_xinfo(?) WHERE key', (name,)
    ).fetchall()
    text = IndexText(sql) if sql else None
    if text and any(collation == DISABLED_COLLATION for _, _, collation in terms):
        raise SqlError(f"no such collation sequence in this SQLite, for the index {name}")
    written = text.terms if text else []
    parts: list[KeyPart] = []
    stored = []
    for place, (column, descending, collation) in enumerate(terms):
        slot = fields[column].slot if column >= 0 else GENERATED
        term = (
            f"c{slot}" if slot != GENERATED else _harmless(written[place], fields) if sql else None
        )
        if term is None:
            break
        # Replicas keep such a column as BINARY, and no filter on it is sent to them.
        comparable = "BINARY" if collation == DISABLED_COLLATION else collation
        stored.append(f"{term} COLLATE {comparable}{' DESC' * descending}")
        if slot != GENERATED and len(parts) == place:
            parts.append(KeyPart(slot, collation))
    where = source_text(sql or "", text.where if text else ())
    plain = Index(
        name,
        unique=bool(unique),
        primary=origin == "pk",
        parts=tuple(parts),
        stored=", ".join(stored),
    )
    if len(parts) == len(terms) and not where:
        return plain
    spelled = [
        quoted(fields[column].name) if column >= 0 else source_text(sql or "", written[place])
        for place, (column, _, _) in enumerate(terms)
    ]
    collations = tuple(collation for _, _, collation in terms)
    return replace(plain, terms=", ".join(spelled), collations=collations, where=where)


def _harmless(term: Tokens, fields: list[Field]) -> str | None:
    """Return a term's SQL for the replicas, if it is a harmless function of a stored column."""
    if len(term) == 2 and term[0].name in _HARMLESS_FUNCTIONS and len(term[1].items) == 1:
        for field in fields:
            if folded(field.name) == term[1].items[0].name and field.slot != GENERATED:
                return f"{term[0].name}(c{field.slot})"
    return None
