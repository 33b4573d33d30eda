"""Refuses the use of stale derived data, and records how far its rebuild has got.

A table's derived data is its unique entries and its materialized views.
"""

import msgspec

from quorlite.protocol.catalog import COUNCIL_SHARD, SCHEMA
from quorlite.protocol.errors import SqlError, Unavailable
from quorlite.protocol.items import Item, Record, Row, Values
from quorlite.query.schema.model import Relation, Schema


class RebuildCursor(Record, frozen=True):
    """Records how far a rebuild has got. It commits together with each page of rows."""

    # This node committed it.
    worker: str
    rows: int = 0
    # This is None once there are no more rows.
    next_key: bytes | None = b""
    # This counts each materialized view's groups so far whose sum does not fit an integer.
    overflows: dict[int, int] = {}  # noqa: RUF012

    @classmethod
    def in_row(cls, row: Row) -> "RebuildCursor | None":
        return msgspec.msgpack.decode(row.values[1], type=cls) if row.values else None

    def values(self) -> Values:
        return 0, msgspec.msgpack.encode(self)


def progress_item(table: int) -> Item:
    """Return the item that stores the cursor of a table's rebuild."""
    return Item(SCHEMA.id, b"rebuild" + table.to_bytes(8), COUNCIL_SHARD)


def rebuild_in_words(name: str, progress: RebuildCursor | None) -> str:
    done = f"has done {progress.rows:,} of its rows" if progress else "has not begun"
    return (
        f"The unique values and materialized views of the table {name} are being rebuilt, after "
        f"REINDEX or a change of SQLite. That {done}."
    )


class Rebuilding(Unavailable):
    """Means that a request needs derived data that is stale in the schema that it ran on."""

    def __init__(self, base: Relation, schema: Schema) -> None:
        super().__init__(
            f"The unique values and materialized views of the table {base.name} were being "
            "rebuilt when this transaction or snapshot needed them. Nothing was written; begin a "
            "new one."
        )
        self.base = base
        self.revision = schema.revision


def require_built(schema: Schema, relation: Relation) -> None:
    """Refuse to use a table's derived data, or a materialized view, that cannot be relied on."""
    if (base := schema.base_of(relation)).table.id in schema.stale:
        raise Rebuilding(base, schema)
    require_enabled(relation)


def require_enabled(relation: Relation) -> None:
    if relation.disabled:
        raise SqlError(disabled_view_in_words(relation))


def disabled_view_in_words(view: Relation) -> str:
    return (
        f"The materialized view {view.name} is disabled: {view.disabled}. Drop it, or mend the "
        f"cause and run REINDEX {view.name}."
    )
