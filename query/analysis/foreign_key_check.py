"""Makes `PRAGMA foreign_key_check` a query, which SQLite answers from the keys that it is given."""

from itertools import pairwise

from quorlite.query.parse.statement import Statement, parse
from quorlite.query.parse.tokens import Kind, find, folded, literal, walk
from quorlite.query.schema.foreign_keys import foreign_keys_in
from quorlite.query.schema.model import Schema

PRAGMA = "foreign_key_check"
TABLE = f"pragma_{PRAGMA}"


def is_pragma(pragma: Statement) -> bool:
    return any(token.name == PRAGMA for token in pragma.tokens[1:4:2])


def as_query(pragma: Statement) -> Statement:
    """Return the query that stands for this PRAGMA."""
    last = pragma.tokens[-1]
    named = last.items or pragma.tokens[find(pragma.tokens, "=") + 1 :]
    return parse(f"SELECT * FROM {TABLE}({literal(named[0].name) if named else ''})")


def columns_checked(statement: Statement, schema: Schema) -> dict[str, set[str]]:
    """Return the columns of each table that a statement's checks can look at, by folded name."""
    arguments = [
        following.items
        for token, following in pairwise([*walk(statement.tokens), statement.tokens[0]])
        if token.name == TABLE
    ]
    is_plain = [len(each) == 1 and each[0].kind is Kind.STRING for each in arguments] == [True]
    columns: dict[str, set[str]] = {}
    for key in foreign_keys_in(schema):
        if not is_plain or key.child == folded(arguments[0][0].name):
            columns.setdefault(key.child, set()).update(key.columns)
            if key.parent in schema.relations:
                columns.setdefault(key.parent, set()).update(key.parent_columns)
    return columns
