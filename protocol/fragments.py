"""Defines a query's fragments: the SQL that a coordinator has run where the rows are."""

from enum import IntEnum

from quorlite.protocol.items import Record


class Form(IntEnum):
    """Says how a fragment's rows are packed.

    All but ROWS start with a column of distinct values.
    """

    ROWS = 0
    KEYS = 1
    BLOOM = 2
    SKETCH = 3


class TableRead(Record, frozen=True):
    """Names the shards of a table that a fragment reads.

    The SQL sees them as `u{reference}`, with columns `c{reference}_{slot}`. With `slots` of None it
    has no such view, and reads the replica's own tables.
    """

    reference: int
    table: int
    slots: tuple[int, ...] | None
    shards: tuple[int, ...]


class FragmentInput(Record, frozen=True):
    """Names one part of an earlier step's output. The SQL sees it as `s{step}`."""

    step: int
    part: int
    sites: tuple[str, ...]
    form: Form
    # The column definitions of the table that receives it.
    columns: str
    # The terms of an index on that table, if it needs one.
    index: str = ""


class Routing(Record, frozen=True):
    """Sends each output row to `parts[hash of its column, modulo their number]`."""

    column: int
    collation: str
    parts: tuple[int, ...]


class Fragment(Record, frozen=True, omit_defaults=True):
    """Describes one step of a query for one node: its SQL, its inputs and its output's form."""

    step: int
    sql: str
    reads: tuple[TableRead, ...]
    # Whether the coordinator reads the output, so that its first chunk may ride on the report.
    final: bool = False
    inputs: tuple[FragmentInput, ...] = ()
    form: Form = Form.ROWS
    collation: str = "BINARY"
    bits_per_key: int = 0
    routing: Routing | None = None
    # Chunks of keys from the coordinator. The SQL sees them as `s{step}`.
    keys: tuple[bytes, ...] = ()


class Report(Record, frozen=True):
    """Tells the coordinator what one fragment produced, and what it cost."""

    rows: int
    micros: int
    # The bytes that each input cost to fetch from other nodes.
    pulled: tuple[int, ...]
    # For each table read, the writes that the node has had since it started. Statistics age by it.
    writes: tuple[int, ...]
    first_chunk: bytes | None
    more_chunks: bool
