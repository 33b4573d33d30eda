"""Stores a materialized view's SQL as a comment in the table that stands for it in SQLite.

So the definition travels wherever the table's does: into sqlite_master, backups and exports.
"""

import re
from collections.abc import Iterable
from itertools import takewhile

from quorlite.query.parse.tokens import Kind, quoted, tokenize

OPENING = "CREATE MATERIALIZED VIEW "
_COMMENT = "-- "


def table_sql(name: str, view_sql: str, columns: Iterable[str]) -> str:
    """Return the CREATE TABLE that stands for a materialized view."""
    comment = re.sub(r"(?m)^", _COMMENT, view_sql)
    return f"CREATE TABLE {quoted(name)} (\n{comment}\n{', '.join(columns)})"


def view_sql_in(sql: str) -> str | None:
    """Return the CREATE MATERIALIZED VIEW that a definition stands for, if it stands for one."""
    start = f"(\n{_COMMENT}{OPENING}"
    if start not in sql or not sql.startswith("CREATE TABLE"):
        return None
    columns = next(token for token in tokenize(sql) if token.kind is Kind.GROUP)
    if not sql.startswith(start, columns.start):
        return None
    lines = takewhile(lambda line: line.startswith(_COMMENT), sql[columns.start :].split("\n")[1:])
    return "\n".join(line.removeprefix(_COMMENT) for line in lines)
