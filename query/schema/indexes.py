"""Reads a table's indexes from SQLite."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import apsw

from quorlite.protocol.errors import SqlError
from quorlite.protocol.items import Term
from quorlite.query.parse.definition_text import IndexText
from quorlite.query.parse.tokens import quoted, source_text
from quorlite.query.schema.model import DISABLED_COLLATION, GENERATED, Field, KeyPart

# SQLite lists the rowid as this column.
_ROWID = -1


@dataclass(frozen=True)
class DeclaredIndex:
    """Describes one index of a table as the user defined it."""

    name: str
    unique: bool
    primary: bool
    terms: tuple[Term, ...]
    # This has the SQL of each term.
    spelled: tuple[str, ...]
    where: str = ""
    # Without a rowid, these columns of the primary key follow the terms.
    rest_of_key: tuple[Term, ...] = ()

    @property
    def parts(self) -> tuple[KeyPart, ...]:
        """Return the leading terms that are stored columns."""
        stored = takewhile(lambda term: term.slot is not None, self.terms)
        return tuple(KeyPart(term.slot or 0, term.collation or "BINARY") for term in stored)

    @property
    def computes(self) -> bool:
        """Say whether it is partial, or has a term that is not a stored column."""
        return bool(self.where) or len(self.parts) < len(self.terms)


def indexes_of(connection: apsw.Connection, table: str, fields: list[Field]) -> list[DeclaredIndex]:
    listed = connection.execute(
        'SELECT l.name, "unique", origin, sql FROM pragma_index_list(?) l '
        "LEFT JOIN sqlite_master m ON (m.type, m.name) = ('index', l.name) ORDER BY seq DESC",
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
) -> DeclaredIndex:
    columns: list[Any] = connection.execute(
        'SELECT cid, "desc", upper(coll), key FROM pragma_index_xinfo(?)', (name,)
    ).fetchall()
    text = IndexText(sql) if sql else None
    terms, spelled, rest_of_key = [], [], []
    for place, (column, descending, collation, own) in enumerate(columns):
        slot = fields[column].slot if column >= 0 else GENERATED
        term = Term(None if slot == GENERATED else slot, collation, bool(descending))
        if not own:
            rest_of_key += [term] * (column != _ROWID and origin != "pk")
            continue
        if text and collation == DISABLED_COLLATION:
            raise SqlError(f"no such collation sequence in this SQLite, for the index {name}")
        terms.append(term)
        written = source_text(sql or "", text.terms[place]) if text else ""
        spelled.append(quoted(fields[column].name) if column >= 0 else written)
    return DeclaredIndex(
        name,
        unique=bool(unique),
        primary=origin == "pk",
        terms=tuple(terms),
        spelled=tuple(spelled),
        where=source_text(sql or "", text.where if text else ()),
        rest_of_key=tuple(rest_of_key),
    )
