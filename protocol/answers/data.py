"""Defines the answers about keys, transactions, SQL and changes. Values stay JSON text."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, field

from quorlite.protocol.answers import Answer, Empty
from quorlite.protocol.answers.plan import QueryPlan, Strategy

SettingValue = bool | int | str | dict[str, str]


class Entry(Answer):
    """Holds a key as it was read."""

    key: str
    value: Raw
    version: Annotated[
        int, Meta(description="0 if absent; 1 if written by a transaction still open")
    ]
    ttl: Annotated[float | None, Meta(description="Seconds left, if the key expires")] = None
    lease: Annotated[str | None, Meta(description="The lease that the key is on")] = None


class Written(Answer):
    """Gives the version at which a write committed."""

    version: int


class Deleted(Written):
    """Gives the version of a delete, and says whether the key was there."""

    deleted: bool


class ScanPage(Answer):
    """Holds one page of a scan, with the cursor of the next."""

    items: list[Entry]
    version: int
    cursor: str | None


class Change(Answer):
    """Describes what a commit did to one key or row."""

    key: Annotated[Raw, Meta(description="A key, or an object of the columns that name a row")]
    value: Raw = field(default_factory=Raw)
    deleted: Literal[True] | None = None


class Commit(Answer):
    """Lists the changes that one version made."""

    version: int
    changes: list[Change]


class Changes(Answer):
    """Lists the next few commits of a watch."""

    commits: list[Commit]
    version: Annotated[int, Meta(description="The `after` of the next request")]


class DeleteResult(Answer):
    """Says whether a key was there, or how many keys of a range or a lease were."""

    deleted: bool | int


class AddResult(Answer):
    """Gives the sum that an `add` stored."""

    value: Annotated[Raw, Meta(extra_json_schema={"type": "number"})]


class ScanResult(Answer):
    """Lists the keys that a `scan` read."""

    items: list[Entry]


class SqlStats(Answer):
    """Says how a statement fetched its rows."""

    strategies: list[Strategy]
    bytes_moved: Annotated[int, Meta(description="What reading the rows sent between nodes")]
    statistics_bytes: Annotated[int, Meta(description="What measuring the tables sent besides")]
    rows_read: Annotated[int, Meta(description="The rows that replicas returned for it")]
    rounds: Annotated[int, Meta(description="The rounds between nodes that it waited for")]
    locks: Annotated[int, Meta(description="The keys, ranges and tables that it locked")]


# A row's name is a hash of its table and its key.
ROW_NAME_BYTES = 8
RowNames = Annotated[bytes, Meta(description="Eight bytes for each row, one after another")]


class ShownRows(Answer):
    """Names the stored rows that a query's result shows."""

    names: RowNames
    version: Annotated[int, Meta(description="Any later change to them has a higher version")]


class OverwrittenRows(Answer, omit_defaults=True):
    """Names stored rows that a write changed or deleted, with the versions that they had."""

    names: RowNames
    versions: list[int]
    unnamed: Annotated[
        int | None, Meta(description="The highest version of the rows that were too many to name")
    ] = None


class StreamedRows(Answer):
    """Counts a result's rows that follow the answer, and the lines that they take."""

    rows: int
    lines: Annotated[int, Meta(description="Each line is a JSON list of rows")]


class SqlResult(Answer):
    """Holds what one statement gave."""

    columns: list[str]
    declared_types: Annotated[
        list[str | None], Meta(description="Each column's type in its table, or null if none")
    ]
    rows: list[list[Any]]
    changes: int
    last_insert_id: int | None
    version: int
    stats: SqlStats
    plan: Annotated[QueryPlan | None, Meta(description="In the answer to an EXPLAIN")] = None
    streamed: StreamedRows | None = None
    shown: ShownRows | None = None
    overwritten: OverwrittenRows | None = None
    total_changes: Annotated[
        int | None, Meta(description="What a write changed, with its triggers and foreign keys")
    ] = None
    settings: Annotated[
        dict[str, SettingValue] | None, Meta(description="What it has set, for later requests")
    ] = None


class StatementProgress(Answer):
    """Says how far a long statement has got."""

    phase: Annotated[str, Meta(description="What it is doing, in words")]
    rows: Annotated[int, Meta(description="The rows that this phase has done")]
    total: Annotated[int | None, Meta(description="About how many it has in all, if known")]


class ProgressReport(Answer):
    """Holds a statement's progress."""

    progress: Annotated[
        StatementProgress | None, Meta(description="Null if it is not running, or counts no rows")
    ]


class Cancellation(Answer):
    """Says whether a statement was stopped."""

    cancelled: Annotated[bool, Meta(description="Whether such a statement was running")]


# What one operation can give. msgspec cannot tell these apart, so a client says which it expects.
RESULTS = (Entry, DeleteResult, AddResult, ScanResult, SqlResult, Empty)
_ANY_RESULT = {"anyOf": [{"$ref": f"#/components/schemas/{shape.__name__}"} for shape in RESULTS]}


class Results(Answer):
    """Lists the result of each operation, in order."""

    results: Annotated[Raw, Meta(extra_json_schema={"type": "array", "items": _ANY_RESULT})]


class Committed(Results):
    """Gives a transaction's version, with the results of its last operations."""

    version: int


class Begun(Results):
    """Gives a new transaction's id, with the results of its first operations."""

    txn: str
