"""Rewrites a table's definition without the constraints that some stored row breaks.

SQLite refuses such a row, and its planner would overlook it: `x IS NULL` is false of a NOT NULL
column, and a lookup by a unique value stops at one row. So those constraints become CHECKs, which
the planner does not trust, loading can turn off, and an UPDATE tests only for the columns that it
sets. Unique constraints just go, since their entries are judged afterwards in any case.
"""

from collections.abc import Iterator, Sequence
from enum import IntFlag, auto

from quorlite.query.parse.definition_text import (
    Clause,
    Edit,
    IndexText,
    TableText,
    edited,
    names_in,
)
from quorlite.query.parse.tokens import folded, literal, quoted, source_text
from quorlite.query.schema.inert_columns import inert_while_loading
from quorlite.query.schema.model import GENERATED, REFUSE, Relation, Unique

# This index tells rows apart once the primary key has gone.
IDENTITY_INDEX = "quorlite identity"
NOT_NULL_FAILED = "NOT NULL constraint failed: "
# This is valid for a column and for a table, with or without a name before it.
_NO_CONSTRAINT = "CHECK (1)"
_STRICT_TYPES = {
    "int": "integer",
    "integer": "integer",
    "real": "real",
    "text": "text",
    "blob": "blob",
}


class Relaxed(IntFlag):
    """Lists the ways in which a table's definition can be relaxed."""

    NOTHING = 0
    # Generated columns are worked out only when read, and whatever indexes them is inert.
    GENERATED = auto()
    # Indexes that are partial or on an expression are inert.
    INDEXES = auto()
    NOT_NULL = auto()
    TYPES = auto()
    UNIQUE = auto()
    PRIMARY = auto()
    # Disabled generated columns that no constraint needs are NULL, for a write that reads none.
    UNREAD = auto()
    # A table that is WITHOUT ROWID has one, by which a row that has just changed can be read.
    ROWID = auto()
    # Virtual columns are stored, unless they are to be worked out only when read.
    STORED = auto()

    CONSTRAINTS = GENERATED | INDEXES | NOT_NULL | TYPES | UNIQUE | PRIMARY


def loses_primary_key(relation: Relation, relaxed: Relaxed) -> bool:
    """Say whether relaxing a table in these ways takes its primary key away.

    One that is the key of the rows themselves cannot be broken, so it stays unless its collation is
    missing.
    """
    return Relaxed.PRIMARY in relaxed and bool(relation.uniques_in_key or relation.disabled_keys)


def surely_enforced(relation: Relation, relaxed: Relaxed) -> list[Unique]:
    """Give the unique constraints that the relaxed table is sure to have still."""
    computed = not relaxed & (Relaxed.GENERATED | Relaxed.INDEXES)
    return [u for u in relation.uniques if Relaxed.UNIQUE not in relaxed and (u.parts or computed)]


class Relaxation:
    """Writes the definition of one table, relaxed in the given ways."""

    def __init__(
        self, relation: Relation, table_sql: str, index_sqls: Sequence[str], relaxed: Relaxed
    ) -> None:
        self._relation = relation
        self._sql = table_sql
        self._table = TableText(table_sql)
        self._indexes = {sql: IndexText(sql) for sql in index_sqls}
        self._relaxed = relaxed
        self._keyless = loses_primary_key(relation, relaxed)
        generated = {folded(field.name) for field in relation.fields if field.slot == GENERATED}
        self._inert = generated if Relaxed.GENERATED in relaxed else set()

    def statements(self) -> Iterator[str]:
        """Give the CREATE statements of the table and its indexes."""
        table, relation = self._table, self._relation
        edits = [c.replaced_by(new) for c in table.clauses if (new := self._instead_of(c))]
        gains_rowid = self._keyless or Relaxed.ROWID in self._relaxed
        options = ["WITHOUT ROWID"] * ("WITHOUT" in table.options and not gains_rowid)
        if Relaxed.ROWID in self._relaxed:
            # An INTEGER PRIMARY KEY would become that rowid.
            named = (tokens[1] for tokens in table.columns.values() if tokens[1:])
            edits += [Edit(t.start, t.end, " INT ") for t in named if t.name == "integer"]
        if "STRICT" in table.options and Relaxed.TYPES in self._relaxed:
            # Outside STRICT, ANY would turn text that looks like a number into one.
            types = (tokens[1] for tokens in table.columns.values())
            edits += [Edit(t.start, t.end, " BLOB ") for t in types if t.name == "any"]
        elif "STRICT" in table.options:
            options.append("STRICT")
        checks = "".join(f", {check}" for check in self._checks())
        edits.append(Edit(table.body.end - 1, len(self._sql), f"{checks}) {', '.join(options)}"))
        yield edited(self._sql, edits)
        for sql, index in self._indexes.items():
            edits = [index.with_terms("NULL")] if self._is_inert(index) else []
            if index.unique and Relaxed.UNIQUE in self._relaxed:
                edits.append(Edit(index.unique.start, index.unique.end, ""))
            yield edited(sql, edits)
        if self._keyless and not relation.has_hidden_rowid:
            terms = ", ".join(map(self._exactly, relation.identity))
            target = f"{quoted(relation.name)} ({terms})"
            yield f"CREATE UNIQUE INDEX {quoted(IDENTITY_INDEX)} ON {target}"

    def _instead_of(self, clause: Clause) -> str | None:
        """Return the text that replaces a clause, or None if the clause stays."""
        relaxed = self._relaxed
        if clause.kind == "AS" and Relaxed.UNREAD in relaxed and self._is_needless(clause):
            return "AS (NULL)"
        if clause.kind == "AS" and self._inert:
            return inert_while_loading(source_text(self._sql, clause.operand))
        if clause.kind == "AS" and Relaxed.STORED in relaxed:
            return f"AS ({source_text(self._sql, clause.operand)}) STORED"
        on_inert = not self._inert.isdisjoint({clause.column, *names_in(clause.operand)})
        goes = {
            "NOT NULL": Relaxed.NOT_NULL in relaxed or on_inert,
            "UNIQUE": Relaxed.UNIQUE in relaxed or on_inert,
            "PRIMARY": self._keyless,
        }
        return _NO_CONSTRAINT if goes.get(clause.kind) else None

    def _is_needless(self, generated: Clause) -> bool:
        """Say whether a generated column is disabled, and no constraint or column needs it."""
        name = generated.column or ""
        clauses = self._table.of_kind("NOT NULL", "UNIQUE", "CHECK", "AS")
        needed = {c.column for c in clauses if c.kind in ("NOT NULL", "UNIQUE")}.union(
            *(names_in(clause.operand) for clause in clauses if clause is not generated),
            *(names_in(index.rest) for index in self._indexes.values() if index.unique),
        )
        return self._relation.by_name[name].is_disabled and name not in needed

    def _is_inert(self, index: IndexText) -> bool:
        """Say whether an index must lose its terms, so that loading a row does not compute them."""
        computes = index.where or any(
            len(term) > 1 + 2 * (len(term) > 2 and term[-2].keyword == "COLLATE") or term[0].items
            for term in index.terms
        )
        if computes and Relaxed.INDEXES in self._relaxed:
            return True
        return not self._inert.isdisjoint(names_in(index.rest))

    def _checks(self) -> Iterator[str]:
        """Give the CHECKs that judge new values in place of what has gone."""
        relation = self._relation
        typed = "STRICT" in self._table.options and Relaxed.TYPES in self._relaxed
        for field in relation.fields[: relation.declared]:
            name, column = quoted(field.name), f"{relation.name}.{field.name}"
            if field.not_null:
                yield f"CONSTRAINT {quoted(NOT_NULL_FAILED + column)} CHECK ({name} NOTNULL)"
            declared = self._table.columns[folded(field.name)][1].name if typed else ""
            if declared in _STRICT_TYPES:
                found = f"upper(replace(typeof({name}), 'integer', 'int'))"
                rest = literal(f" value in {declared.upper()} column {column}")
                yield (
                    f"CHECK (CASE WHEN typeof({name}) IN ('null', '{_STRICT_TYPES[declared]}') "
                    f"THEN 1 ELSE {REFUSE}('cannot store ' || {found} || {rest}) END)"
                )
        for sql, index in self._indexes.items():
            if self._is_inert(index):
                where = source_text(sql, index.where) or "1"
                for term in index.terms:
                    worked_out = f"length(typeof({source_text(sql, term)}))"
                    yield f"CHECK (CASE WHEN ({where}) THEN {worked_out} END)"

    def _exactly(self, slot: int) -> str:
        """Give a term that the planner never uses, and that is the same only for the same value."""
        name = quoted(self._relation.by_slot[slot].name)
        if slot != self._relation.rowid_slot:
            return f"quote({name}) || hex({name})"
        mismatch = f"{REFUSE}('datatype mismatch', 'SQLITE_MISMATCH')"
        return f"CASE typeof({name}) WHEN 'integer' THEN {name} ELSE {mismatch} END"
