"""Names every bound on a size, a queue or a wait, with its reason."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

KIB = 1024
MIB = 1024 * KIB

Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Limits(BaseModel):
    """Holds the `[limits]` table of the config file."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    # The ceilings keep the largest row or stored answer inside one peer message.
    key_bytes: Annotated[Count, Field(le=64 * KIB)] = 4 * KIB
    value_bytes: Annotated[Count, Field(le=64 * MIB)] = 4 * MIB
    result_bytes: Annotated[Count, Field(le=64 * MIB)] = 32 * MIB
    # A node's streamed results wait in its temporary directory until they have been sent.
    stream_bytes: Count = 4096 * MIB
    # Its ceiling keeps the JSON parser inside the interpreter's stack.
    json_depth: Annotated[Count, Field(le=500)] = 100
    request_bytes: Count = 32 * MIB
    transaction_rows: Count = 100_000
    transaction_bytes: Count = 64 * MIB
    # A write that outgrows those two is run in the temporary directory, up to these.
    spill_rows: Count = 20_000_000
    spill_bytes: Count = 8192 * MIB
    # Every range lock is compared with every other lock request on its table.
    transaction_scans: Count = 10_000
    concurrent_requests: Count = 4096
    concurrent_request_bytes: Count = 256 * MIB
    connections: Count = 16_384
    # For a client to send a request's head, to send its body, or to read the answer.
    transfer_seconds: Seconds = 60
    watchers: Count = 10_000
    open_transactions: Count = 10_000
    open_streams: Count = 10_000
    # Each may hold a thread, a SQLite page cache and a result.
    concurrent_statements: Count = 256
    statement_seconds: Seconds = 60
    # A statement that takes longer is logged.
    slow_statement_seconds: Seconds = 1
    # Statements fail once SQLite has this much in a node. The floor leaves room for the store.
    sqlite_memory_bytes: Annotated[Count, Field(ge=128 * MIB)] = 1024 * MIB
    idle_transaction_seconds: Seconds = 30
    # A driver's pool keeps its Hrana streams between uses, and they hold no locks.
    idle_stream_seconds: Seconds = 3600
    lock_timeout_seconds: Seconds = 10
    majority_timeout_seconds: Seconds = 5
    history_seconds: Seconds = 600
    idempotency_seconds: Seconds = 600
    # A node refuses growth that would leave its disk less than this, or an eighth of a small one.
    disk_free_bytes: Count = 256 * MIB


# Silence is counted in heartbeats and not in seconds, so that a node whose own loop stalled
# does not wake up and blame every peer.
HEARTBEAT_SECONDS = 0.1
SUSPECT_AFTER_HEARTBEATS = 5
DISCONNECT_AFTER_HEARTBEATS = 30
# A connection that nothing has used for this long is tested, in case its other end is gone.
TEST_AFTER_HEARTBEATS = 600
# For a name lookup and a handshake, and then the pause before the next attempt.
CONNECT_SECONDS = 2.0
REDIAL_SECONDS = 0.25

# A peer that has not said who it is gets little memory.
GREETING_BYTES = 1 * MIB
UNGREETED_CONNECTIONS = 64
MESSAGE_BYTES = 128 * MIB
# A peer that reads nothing is disconnected rather than buffered for.
SEND_QUEUE_BYTES = 256 * MIB

# The work done for one message, sized to take milliseconds: heartbeats must keep flowing.
SLICE_ROWS = 500
SLICE_BYTES = 1 * MIB
# Log entries carry no values, so more of them fit in a slice.
LOG_PAGE_ENTRIES = 2000
# The search for a page of some tables' entries passes over no more than this.
LOG_SEARCHED_ENTRIES = 20_000

# How long the last replica is given once a majority has answered without settling the matter.
STRAGGLER_SECONDS = 0.05
# How long a read waits for a bare majority before it asks the other replicas too.
HEDGE_SECONDS = 0.005
# How long a replica that is not needed for a majority may put off its fsync, to share another.
SPARE_SECONDS = 0.01
# How long its request may wait to be sent, so that a whole commit wakes that replica once.
SPARE_SEND_SECONDS = 0.003
# The pause before asking again when there was no majority.
RETRY_SECONDS = 0.02
# A read gives up its place behind a prepared write this often, so abandoned reads do not pile up.
WAIT_OUT_SECONDS = 1.0
# A prepared commit whose coordinator looks alive but has said nothing about it is recovered.
PREPARED_SECONDS = 30.0
# A silent node is waited for this many times as long as a transaction has held its locks, beyond
# the time of a short one. The most is within the wait for a majority, which readers have.
SHORT_TRANSACTION_SECONDS = 0.1
PATIENCE_FACTOR = 4
MOST_PATIENCE_SECONDS = 3.0
# After that a silent coordinator's locks go to whoever wants them, and in the end they go anyway.
UNCLAIMED_LOCK_SECONDS = 20.0

# Most lock waits end sooner than this, and are never reported to the council.
WAIT_REPORT_SECONDS = 0.005
WAIT_REPEAT_SECONDS = 0.02

# What a node shows of its work. A listing must stay small when the node is at its busiest.
LISTED_ROWS = 200
SHOWN_KEY_BYTES = 200
SHOWN_SQL_CHARACTERS = 1000
RECENT_DEADLOCKS = 20
LISTED_LOSSES = 20

# A watcher that has had no commit for this long is told how far the feed has got.
WATCH_HEARTBEAT_SECONDS = 2.0

# Anti-entropy and collection run this often.
REPAIR_SECONDS = 0.5

# A token costs a hundred times its text in memory, and analysis recurses into parentheses.
SQL_TOKENS = 500_000
SQL_DEPTH = 100
# Each request of a transaction copies the list of its savepoints.
SAVEPOINT_DEPTH = 10_000
# A query's rows move between nodes, and into SQLite, in chunks of about this size.
CHUNK_BYTES = 256 * KIB
# A write or a streamed query that moves rows this fast is not stopped by its time limit.
ADVANCING_BYTES_PER_SECOND = 256 * KIB
# A row that is written or tested is far more work than one that is moved, and counts as this much.
ADVANCING_ROW_BYTES = 16 * KIB

# A Hrana request is decoded in one go, and each of its values, steps and conditions is an object.
HRANA_OBJECTS = 1_000_000
# A batch's conditions are evaluated by recursion.
CONDITION_DEPTH = 100
# What one Hrana stream, and all those of a node, keep between requests. Clients store a few dozen.
STORED_SQL_TEXTS = 1000
STORED_SQL_CHARACTERS = 1 * MIB
NODE_STORED_SQL_CHARACTERS = 64 * MIB

# SQLite's highest rowid.
HIGHEST_ID = 2**63 - 1
