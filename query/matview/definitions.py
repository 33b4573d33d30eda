"""Creates and drops materialized views, and refuses changes of schema that would break one.

Making or dropping one gives its base table a new revision. That waits out the table's writers,
and sends any whose cached schema lacks the change back for the new one.
"""

from collections.abc import Callable

import apsw
from msgspec.structs import replace

from quorlite.protocol.catalog import Column, Table
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query.analysis.compile import perform
from quorlite.query.matview.queries import analysis_of
from quorlite.query.parse.statement import Statement, parse
from quorlite.query.parse.tokens import folded, quoted, tokenize
from quorlite.query.schema.model import DISABLED_COLLATION, Derivation, Relation, Schema
from quorlite.query.schema.view_tables import OPENING, table_sql, view_sql_in
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.scratch.disabling import stand_in_for_missing

_COLUMNS_TABLE = "quorlite columns"


def create_in(scratch: ScratchDatabase, statement: Statement, schema: Schema) -> Derivation | None:
    """Make the view's table. SQLite first makes an ordinary view, which names the columns."""
    perform(scratch, statement)
    listed = scratch.execute("SELECT name, sql FROM sqlite_master WHERE type = 'view'")
    made = [(name, sql) for name, sql in listed if folded(name) not in schema.views]
    if not made:
        return None
    [(name, sql)] = made
    if statement.restoring:
        stand_in_for_missing(scratch, statement)
    analysis = analysis_of(scratch, statement, schema)
    scratch.execute(
        f"CREATE TABLE {quoted(_COLUMNS_TABLE)} AS SELECT * FROM {quoted(name)} LIMIT 0"
    )
    typed = list(scratch.execute("SELECT name, type FROM pragma_table_info(?)", (_COLUMNS_TABLE,)))
    scratch.execute(f"DROP TABLE {quoted(_COLUMNS_TABLE)}")
    scratch.execute(f"DROP VIEW {quoted(name)}")
    derivation, columns, key = analysis.derivation, [], []
    if len(typed) != len(derivation.outputs):
        raise SqlError(f"expected {len(typed)} columns for {name}, not {len(derivation.outputs)}")
    for place, (column, declared) in enumerate(typed):
        # CAST(1.0 AS NUMERIC) is a real, which a NUMERIC column would store as an integer.
        kept = "" if declared == "NUM" and analysis.casts[place] else declared
        columns.append(f"{quoted(column)} {kept}".rstrip() + _collate(analysis.collations[place]))
        if (output := derivation.outputs[place]).function == "group":
            collation = derivation.terms[output.of].collation
            key.append(quoted(column) + _collate(collation, analysis.collations[place]))
    columns += [f"PRIMARY KEY ({', '.join(key)})"] if key else []
    view_sql = OPENING + sql[: tokenize(sql)[-1].end].removeprefix("CREATE VIEW ")
    scratch.execute(table_sql(name, view_sql, columns))
    return derivation


def why_uncomputable(scratch: ScratchDatabase, view: Relation, base: Relation) -> str:
    """Say why this SQLite could not work the view out from any row, or nothing if it could."""
    assert view.derivation
    for field in (base.by_name[folded(name)] for name in view.derivation.reads):
        if field.is_disabled or field.collation == DISABLED_COLLATION:
            return f"the column {field.name} needs a function or collation that this SQLite lacks"
    measures = (*view.derivation.terms, *view.derivation.measures)
    # SQLite looks for a collation only where it compares.
    order = "".join(f"{place}, " for place in range(1, len(measures) + 1))
    try:
        query = f"{view.derivation.measuring_sql(quoted(base.name))} ORDER BY {order}1"
        scratch.execute(query, on_compiled=lambda _: False)
    except apsw.SQLError as failure:
        return str(failure)
    return ""


def _collate(collation: str, default: str = "BINARY") -> str:
    return "" if collation == default else f" COLLATE {collation}"


def drop_in(scratch: ScratchDatabase, statement: Statement, schema: Schema) -> None:
    """Run any DROP, and require DROP MATERIALIZED VIEW for just the materialized views."""
    kind, name = statement.tokens[:2][-1], statement.tokens[-1].name
    relation = schema.relations.get(name)
    if relation and relation.derivation and kind.word in ("TABLE", "VIEW"):
        if not statement.materialized:
            raise SqlError(f"use DROP MATERIALIZED VIEW to delete {relation.name}")
        statement = parse(f"DROP TABLE{statement.text[kind.end :]}")
    elif statement.materialized and (relation or name in schema.views):
        raise SqlError(f"{name} is not a materialized view")
    perform(scratch, statement)


def with_views(
    scratch: ScratchDatabase,
    old: Schema,
    new: Schema,
    made: Derivation | None,
    new_id: Callable[[], int],
) -> Schema:
    """Complete a new schema, in which a new materialized view is so far a plain table."""
    relations, known = dict(new.relations), old.by_id
    renewed = [made.base] if made else []
    for name, relation in new.relations.items():
        was = known.get(relation.table.id)
        if was is None and made:
            relations[name] = _as_view(relation, made, new_id())
        elif was and was.derivation and was is not relation:
            _refuse_unless_indexed(was, relation, old, new)
        elif was is not relation and view_sql_in(new.sql_of[name]):
            raise Unsupported(
                f"The table {relation.name} is a copy of a materialized view, and would not be "
                "kept up. Run the statement in its comment instead, or remove the comment."
            )
    for base, views in old.views_by_base.items():
        for view in views:
            if view.table.id not in new.by_id:
                renewed.append(base)
            elif new.sql_of.get(name := folded(known[base].name)) != old.sql_of[name]:
                _refuse_unless_same_query(scratch, view, old, new)
    for base in renewed:
        table = replace(known[base].table, revision=new.revision)
        relations[folded(known[base].name)] = replace(known[base], table=table)
    return replace(new, relations=relations)


def _as_view(relation: Relation, derivation: Derivation, tallies_id: int) -> Relation:
    table = replace(relation.table, columns=(*relation.table.columns, Column("BLOB")))
    tallies = Table(tallies_id, (Column("INTEGER"),), (), table.revision)
    return replace(relation, table=table, derivation=derivation, tallies=tallies)


def _refuse_unless_indexed(was: Relation, now: Relation, old: Schema, new: Schema) -> None:
    """Refuse any change to a materialized view other than to its plain indexes."""
    if old.sql_of[folded(was.name)] != new.sql_of[folded(now.name)]:
        raise Unsupported(
            f"Altering the materialized view {was.name} is not supported; drop it and create it "
            "again."
        )
    # Any index but a plain one could refuse a row of the view.
    if now.uniques or now.computes:
        raise Unsupported(
            "An index that is unique, partial or on an expression is not supported on a "
            "materialized view."
        )


def _refuse_unless_same_query(
    scratch: ScratchDatabase, view: Relation, old: Schema, new: Schema
) -> None:
    """Refuse a change of a base table that alters what a view's query means.

    Even an added column can change what a name in the query refers to.
    """
    assert view.derivation
    statement = parse(view_sql_in(old.sql_of[folded(view.name)]) or "")
    try:
        same = analysis_of(scratch, statement, new).derivation == view.derivation
    except (SqlError, Unsupported):
        same = False
    if not same:
        raise SqlError(
            f"the materialized view {view.name} depends on {old.by_id[view.derivation.base].name} "
            "as it is; drop the view first"
        )
