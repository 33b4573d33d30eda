"""Tells whether a statement is sure to be quick on a few small rows, so that it may run inline."""

from collections.abc import Iterable

from quorlite.query.analysis.shape import Shape
from quorlite.query.parse.statement import Statement, parse
from quorlite.query.parse.tokens import (
    quoted,
    walk,
    word_set,
)
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.scratch.database import FIXED_TIME, ScratchDatabase

INLINE_CHARACTERS, INLINE_STEPS, INLINE_REFERENCES = 2000, 300, 2
# These are opcodes of the programs that SQLite compiles statements to.
_COSTLY_STEPS = {"Concat", "Gosub", "InitCoroutine", "OpenPseudo", "SorterOpen", "VOpen"}
_CALLS = ("Function", "PureFunc", "AggStep")
_CHEAP_FUNCTIONS = word_set(f"""
    abs count current_date current_time current_timestamp date datetime length lower max min
    nullif round sum total typeof unixepoch upper {FIXED_TIME}
""")


def is_quick(
    scratch: ScratchDatabase,
    schema: Schema,
    sql: str,
    shape: Shape,
    target: Relation | None,
    names: Iterable[str],
) -> bool:
    """Say whether `sql`, and all that it makes SQLite compute, is short and has no loops.

    `names` has everything in the statement that could name a table or a view.
    """
    relations = {r.relation.table.id: r.relation for r in shape.references}.values()
    # Loading a row for a write tests all its table's CHECKs.
    checked = (relation for relation in relations if target and relation.has_checks)
    implied = [f"INSERT INTO {quoted(relation.name)} DEFAULT VALUES" for relation in checked]
    # A write also works out the expressions of its table's materialized views.
    for view in schema.working_views(target) if target else ():
        assert target and view.derivation
        implied.append(view.derivation.measuring_sql(quoted(target.name)))
    return (
        len(shape.references) <= INLINE_REFERENCES
        and not any(relation.computes for relation in (*relations, target) if relation)
        and all(name not in schema.views and not name.startswith("sqlite_") for name in names)
        and len(sql) <= INLINE_CHARACTERS
        and all(_has_no_loops(scratch, parse(each)) for each in (sql, *implied))
    )


def _has_no_loops(scratch: ScratchDatabase, statement: Statement) -> bool:
    """Say whether a statement loops only over its tables, and can make no value much longer."""
    if len(statement.text) > INLINE_CHARACTERS or any(
        token.word == "WITH" for token in walk(statement.tokens)
    ):
        return False
    blanks = [None] * len(statement.parameters)
    try:
        program = list(scratch.connection.execute(statement.text, blanks, explain=1))
    except UnicodeDecodeError:
        # The listing shows a blob literal as text, which need not be UTF-8.
        return False
    called = {step[5].partition("(")[0] for step in program if step[1] in _CALLS}
    # Nested subqueries can flatten into a program that is far longer than their text.
    if len(program) > INLINE_STEPS:
        return False
    return called <= _CHEAP_FUNCTIONS and _COSTLY_STEPS.isdisjoint(step[1] for step in program)
