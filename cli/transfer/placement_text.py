"""Adds a table's placement to its definition, which `sqlite_master` gives without it.

The shell shows it as the `WITH (...)` that made it. SQLite would refuse that, so an exported file
has it in a comment before the first column, where a dump of the file keeps it too.
"""

import json
import re
from collections.abc import Callable, Sequence

import click
import msgspec

import quorlite
from quorlite.cli.common.terminal import printable
from quorlite.cli.transfer.placement_options import placed
from quorlite.cli.transfer.tables import definition_of
from quorlite.protocol.answers.bulk import Manifest, TableFacts
from quorlite.protocol.errors import SqlError
from quorlite.query.parse.definition_text import TableText
from quorlite.query.parse.tokens import Kind, folded, split, tokenize
from quorlite.query.schema.view_tables import view_sql_in

_OPENING = "/* Quorlite placement: "
_COMMENT = re.compile(re.escape(_OPENING) + r"(.*?) \*/")
_OPTIONS = ("shard_key", "replicas", "nodes")
_OTHER_FACTS: dict[str, object] = {
    "columns": [],
    "rowid": None,
    "autoincrement": False,
    "highest_id": 0,
}


def members_of(db: quorlite.Database) -> list[str]:
    """Name the nodes that a new table can be placed on."""
    nodes = db.status()["nodes"]
    return [node["name"] for node in nodes if node["state"] not in ("joining", "leaving")]


def shown_definitions(manifest: Manifest) -> dict[str, str]:
    """Map each stored definition to the statement that would make it again, placed as it is."""

    def shown(sql: str, table: TableFacts) -> str:
        # Nothing is adapted to a cluster that has just the nodes which the table needs.
        count = table.replicas if isinstance(table.replicas, int) else 0
        return _with_options(sql, table, table.nodes or [""] * count)

    return dict(zip(manifest.definitions, _rewritten(manifest, shown), strict=True))


def exported_definitions(manifest: Manifest) -> list[str]:
    """Give the definitions, with a comment in those of the tables that are placed."""
    return _rewritten(manifest, _with_comment)


def imported_definition(sql: str, members: Callable[[], Sequence[str]]) -> str:
    """Turn the comment of an exported table into options, as near as this cluster allows."""
    sql, comment = _split_comment(sql)
    if comment is None:
        return sql
    try:
        name = definition_of(sql.replace("TABLE IF NOT EXISTS ", "TABLE ", 1)).name
        table = msgspec.convert({**json.loads(comment), **_OTHER_FACTS, "name": name}, TableFacts)
    except (ValueError, TypeError):
        raise SqlError("A table's comment on its placement is damaged; remove it.") from None
    return _with_options(sql, table, members())


def _rewritten(manifest: Manifest, rewrite: Callable[[str, TableFacts], str]) -> list[str]:
    tables = {table.name: table for table in manifest.tables}
    # A materialized view goes where its base table is. A comment that was stored is out of date.
    return [
        rewrite(_split_comment(sql)[0], tables[name])
        if kind == "table" and not view_sql_in(sql)
        else sql
        for kind, name, _, sql in map(definition_of, manifest.definitions)
    ]


def _with_options(sql: str, table: TableFacts, members: Sequence[str]) -> str:
    sql, notices = placed(sql, table, primary_key_of(sql, table), members)
    for notice in notices:
        click.echo(printable(notice), err=True)
    return sql


def _with_comment(sql: str, table: TableFacts) -> str:
    if table.replicas is None and table.shard_key in ([], primary_key_of(sql, table)):
        return sql
    # No column's name can end the comment once its stars are escaped.
    options = json.dumps({name: getattr(table, name) for name in _OPTIONS}).replace("*", r"\u002a")
    start = TableText(sql).body.start + 1
    return f"{sql[:start]}{_OPENING}{options} */{sql[start:]}"


def _split_comment(sql: str) -> tuple[str, str | None]:
    if _OPENING in sql and sql.startswith("CREATE TABLE"):
        starts = (token.start + 1 for token in tokenize(sql) if token.kind is Kind.GROUP)
        if found := _COMMENT.match(sql, next(starts, 0)):
            return sql[: found.start()] + sql[found.end() :], found[1]
    return sql, None


def primary_key_of(sql: str, table: TableFacts) -> list[str]:
    """Name the primary key's columns, spelled as the shard key spells any of them."""
    spellings = {folded(name): name for name in table.shard_key}
    names: list[str] = []
    for clause in TableText(sql).of_kind("PRIMARY"):
        terms = (term[0].name for term in split(clause.operand))
        names += terms if clause.column is None else [clause.column]
    return [spellings.get(name, name) for name in names]
