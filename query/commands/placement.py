"""Answers `PRAGMA table_placement`, since `sqlite_master` shows a table without its options."""

from quorlite.protocol.items import Values
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.table_options import options_of

PLACEMENT_COLUMNS = ["option", "value"]


async def placement_rows(session: StatementSession, table: str) -> list[Values]:
    """Return a table's options that are not at their defaults, as `WITH (...)` would take them."""
    await session.hold_schema()
    schema, name = session.schema, folded(table)
    relation = schema.relations.get(name)
    if relation is None or name == "kv" or relation.derivation:
        return []
    options = options_of(relation, schema, session.cluster.placement.catalog)
    shard_key = (relation.declared_names[column].name for column in options.shard_key)
    rows: list[Values] = [
        ("shard_key", ",".join(shard_key)),
        ("replicas", options.replicas),
        ("nodes", ",".join(options.nodes)),
    ]
    return [row for row in rows if row[1]]
