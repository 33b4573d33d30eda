"""Runs libSQL's ALTER TABLE ... ALTER COLUMN name TO definition, which drizzle-kit writes.

SQLite lacks this form, so the table's text is edited. No row is rewritten, and the column must
therefore go on being stored, compared and keyed as it was.
"""

from typing import Any

import apsw

from quorlite.protocol.errors import ConstraintViolation, SqlError, Unsupported
from quorlite.query.parse.definition_text import Edit, TableText, edited
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import folded, quoted, source_text, split, tokenize, walk
from quorlite.query.schema.alterations import table_and_action
from quorlite.query.schema.introspection import affinity_of
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import ScratchDatabase


def replace_column(scratch: ScratchDatabase, alter: Statement) -> None:
    """Give a column its new definition, and test the rows that the database has against it."""
    relation, action = table_and_action(alter, scratch.schema)
    name, named, definition = relation.name, action[2], action[4:]
    old = scratch.schema.sql_of[folded(name)]
    if not (column := TableText(old).columns.get(named.name)):
        raise SqlError(f"no such column: {named.name}")
    if definition[0].name != named.name or len(split(definition)) > 1:
        raise SqlError("After TO, define that one column. To rename it, use RENAME COLUMN.")
    if relation.derivation:
        raise Unsupported(f"Altering the materialized view {name} is not supported.")
    if scratch.stored.relaxed(relation):
        raise ConstraintViolation(f"Rows of {name} break its constraints. Mend them first.")
    new = edited(old, [Edit(column[0].start, column[-1].end, source_text(alter.text, definition))])

    scratch.reusable = False
    _check_is_stored_alike(scratch, relation, old, new)
    scratch.connection.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1)
    scratch.execute(
        "UPDATE sqlite_master SET sql = ? WHERE type = 'table' AND name = ?", [new, name]
    )
    scratch.execute("PRAGMA writable_schema = RESET")
    with scratch.guarded(altering=True):
        [(verdict,), *_] = scratch.execute(f"PRAGMA quick_check({quoted(name)})").fetchall()
    if verdict != "ok":
        raise ConstraintViolation(f"constraint failed: a stored row would break it ({verdict})")


def _check_is_stored_alike(
    scratch: ScratchDatabase, relation: Relation, old: str, new: str
) -> None:
    """Have SQLite judge the new definition, and refuse one that would store rows differently."""
    before = _storage_of(scratch, relation.name, old)
    scratch.execute("SAVEPOINT trial")
    scratch.execute(f"DROP TABLE {quoted(relation.name)}")
    with scratch.guarded():
        scratch.execute(new)
    after = _storage_of(scratch, relation.name, new)
    scratch.execute("ROLLBACK TO trial; RELEASE trial")
    for subject in (subject for subject in before if before[subject] != after[subject]):
        raise Unsupported(
            f"ALTER COLUMN ... TO cannot change a column's {subject}. Copy the rows of "
            f"{relation.name} to a new table instead, and give that its name."
        )


def _storage_of(scratch: ScratchDatabase, table: str, sql: str) -> dict[str, Any]:
    """Return what decides how a table's rows are stored, under the words for each part."""
    text, execute = TableText(sql), scratch.execute
    columns: list[Any] = execute(
        "SELECT name, type, pk FROM pragma_table_xinfo(?)", [table]
    ).fetchall()
    keys = execute(
        "SELECT list.name, origin, term.* FROM pragma_index_list(?) AS list, "
        "pragma_index_xinfo(list.name) AS term WHERE origin <> 'c' ORDER BY list.name, seqno",
        [table],
    ).fetchall()
    metadata = scratch.connection.column_metadata
    return {
        "type to one of another affinity": [
            affinity_of(declared, "STRICT" in text.options) for _, declared, _ in columns
        ],
        "collation": [metadata("main", table, name)[1].upper() for name, _, _ in columns],
        "PRIMARY KEY or UNIQUE": (keys, [place for _, _, place in columns]),
        "AUTOINCREMENT": any(token.keyword == "AUTOINCREMENT" for token in walk(tokenize(sql))),
        "generated value": [(c.column, source_text(sql, c.tokens)) for c in text.of_kind("AS")],
    }
