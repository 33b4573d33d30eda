"""Defines everything that nodes say to each other."""

from enum import Enum
from typing import Any, Generic, TypeVar

from msgspec import Struct

from quorlite.protocol.answers.data import StatementProgress
from quorlite.protocol.blocks import Block
from quorlite.protocol.catalog import Address, Catalog, FoundingConfig, Table
from quorlite.protocol.fragments import Fragment, Report
from quorlite.protocol.items import Arrival, Change, Item, Record, Row, Span, Write

PEER_PROTOCOL = 4

# Coordinator, its boot number, and a counter. Transactions and commits are counted apart.
TxnId = tuple[str, int, int]
CommitId = tuple[str, int, int]
# A replica's boot number and a counter: one unbroken tenure of a transaction's locks there.
OwnerId = tuple[int, int]
# Version, table, key, shard.
LogEntry = tuple[int, int, bytes, int]
# The key, shard and version of a write that set a ttl.
Timer = tuple[bytes, int, int]

Answer = TypeVar("Answer")


class Message(Struct, array_like=True, tag=True, gc=False):
    """Is the base of all messages. Each is encoded as its class's name and then its fields."""


class Request(Message, Generic[Answer]):
    """Is a message that is answered with an `Answer` or a `Refusal`."""


class Reason(Enum):
    """Says why a request was refused."""

    UNREACHABLE = "unreachable"
    BUSY = "busy"
    DEADLOCK = "deadlock"
    TIMED_OUT = "timed out"
    TOO_OLD = "too old"
    FORGOTTEN = "forgotten"
    OUTBID = "outbid"
    # Damage has taken a row that the answer depends on.
    LOST = "lost"
    # The replica cannot search that index quickly, as when it is still building it.
    UNINDEXED = "unindexed"
    # The replica's disk has no room for the writes.
    FULL = "full"


class Refusal(Message):
    """Refuses a request. With OUTBID, `ballot` is the one that has been promised."""

    reason: Reason
    ballot: int = 0


class Done(Message):
    """Says that a request has been carried out."""


# Connections


class Sighting(Record, frozen=True):
    """Records the latest epoch in which a directory was seen, and how far it was complete."""

    epoch: int
    complete: int
    # The boot in which it said so.
    boot: int = 0


class Start(Record, frozen=True):
    """Records how complete a directory was when its node started."""

    directory: str
    boot: int
    complete: int


Witnessed = dict[str, Sighting]


class Hello(Message):
    """Introduces a node, as the first message in each direction."""

    protocol: int
    name: str
    directory: str
    address: Address
    plan: FoundingConfig
    catalog: Catalog | None
    voting: bool
    witnessed: Witnessed
    starts: list[Start]
    # The build of SQLite that computes its derived data.
    sqlite: str
    # The latest start of each node whose vote it has counted, and its own `complete` marks.
    voters: list[Start]
    complete: dict[int, int]


class SteppedAside(Message):
    """Answers a greeting, for a node that is running and cannot use its database."""

    reason: str


class Adopt(Message):
    """The council has chosen this as the next catalog."""

    catalog: Catalog


class Heartbeat(Message):
    """Shows that the sender is alive."""

    # Whether the sender hears the receiver. A peer that does not will never answer.
    hearing: bool
    # The number of the receiver's latest waking that the sender has heard of.
    echo: int = 0
    # The number of the sender's own, if it is counting silence and so wants a heartbeat back.
    waking: int = 0


# Locks


class Claim(Record, frozen=True):
    """Names a key lock that is wanted, and whether the grant should carry the row."""

    item: Item
    exclusive: bool
    fetch: bool
    # This is claimed with the key, for a write that may enter a range that another has locked.
    arrival: Arrival | None = None


class Granted(Message):
    """Grants the leading claims of a lock request, with one row for each."""

    owner: OwnerId
    rows: list[Row]
    # The live items that the replica has in each span, if they were asked for.
    listed: list[list[Item]] = []


class Lock(Request[Granted]):
    """Asks for locks. `number` counts the transaction's requests, and `age` picks a victim."""

    txn: TxnId
    age: int
    number: int
    wait: bool


class LockKeys(Lock):
    """Lock keys in order, as far as they are free. With `wait`, queue for the only one."""

    claims: list[Claim]


class LockSpans(Lock):
    """Lock ranges in order, as far as they are free. With `wait`, queue for the only one."""

    spans: list[Span]
    exclusive: bool
    listing: bool


class HandBack(Message):
    """Undo lock request `number`, all but its first `keep` claims."""

    txn: TxnId
    number: int
    keep: int


class Release(Message):
    """Free all of a transaction's locks that are not prepared."""

    txn: TxnId


class Reclaim(Message):
    """Keep the locks of these transactions, and free any others that the sender's silence left."""

    txns: list[TxnId]


# Reads. `at` is a snapshot's version; None means the latest state.


class Rows(Message):
    """Gives a row for each item read. None stands for one that must be asked for again, alone."""

    rows: list[Row | None]


class ReadItems(Request[Rows]):
    """Read items. With `wait`, wait out their prepared writes rather than skip them."""

    items: list[Item]
    at: int | None
    wait: bool


class Peek(Request[Rows]):
    """Read the rows that these claims fetch, and lock nothing. None stands for a taken lock.

    The answer covers a leading run of the claims, which fits a slice.
    """

    claims: list[Claim]


class ReadStale(Request[Rows]):
    """Read an item as this replica has it, without waiting for prepared writes."""

    item: Item


class RowsAtClock(Message):
    """Gives rows as of a version. None stands for one that must be asked for again."""

    version: int
    rows: list[Row | None]


class ReadAtClock(Request[RowsAtClock]):
    """Raise a council member's clock to this version, and read as of that clock, or `exactly`."""

    items: list[Item]
    version: int
    exactly: bool = False


class Page(Message):
    """Gives a span's rows and tombstones. `last` is the last key covered, or None at the end."""

    changes: list[Change]
    last: bytes | None


class ReadSpan(Request[Page]):
    """Read the first page of a span."""

    span: Span
    reverse: bool
    limit: int
    at: int | None


class RangeRead(Record, frozen=True):
    """Asks for the first live rows of a span, from either end."""

    span: Span
    reverse: bool
    limit: int


class RangePage(Record, frozen=True):
    """Gives rows and their entries. `last` is the last entry covered, or None at the end."""

    changes: list[Change]
    entries: list[bytes]
    last: bytes | None


class RangePages(Message):
    """Gives a page for each of the leading ranges."""

    pages: list[RangePage]
    # The rows that were left out because another transaction has locked them.
    skipped: list[Item]


class ReadRanges(Request[RangePages]):
    """Read the first page of some ranges of one table."""

    ranges: list[RangeRead]
    at: int | None
    # Every other slot of a row is sent as NULL.
    slots: list[int]
    # This node has these shards itself, so that others need send only their rows' versions.
    asker: str
    askers_shards: list[int]
    # Leave out the rows that this transaction would have to wait for.
    skipping: TxnId | None = None


class Repair(Message):
    """Take these committed writes, which the receiver was seen to lack."""

    changes: list[Change]


class ChangePage(Message):
    """Gives logged writes. `last` is the last entry covered, or None if that is all of them."""

    changes: list[Change]
    last: LogEntry | None


class ReadChanges(Request[ChangePage]):
    """Read the writes to a span in the log's order, through a snapshot's version."""

    span: Span
    after: LogEntry
    through: int


# Expiry


class Remaining(Message):
    """Gives each timer's seconds left, or None for one that the replica does not have."""

    seconds: list[float | None]


class AskTimers(Request[Remaining]):
    """Ask how long these timers have left."""

    timers: list[Timer]


class Backlog(Message):
    """The sender is working through many keys that are due."""


# Commit


class Seen(Record, frozen=True):
    """Records the version at which a transaction read an item, for prepare to check."""

    item: Item
    version: int
    live: bool
    # If given, a delete above this version counts as a change, though the item is absent again.
    # For an idempotency key, so does the collection of any that were written above it.
    unused_since: int | None = None


class HeldSpan(Record, frozen=True):
    """Records a range lock, and the grants under which it was read."""

    span: Span
    exclusive: bool
    owners: dict[str, OwnerId]


class VoteUnit(Record, frozen=True):
    """Holds a part of one transaction that a replica votes on as a whole."""

    txn: TxnId
    reads: list[Seen]
    writes: list[Write]
    held: HeldSpan | None = None
    # Its transaction holds no locks, and no other such transaction of the commit has its items.
    unlocked: bool = False
    # The SQL tables that it writes, for a replica that missed their creation or their last change.
    tables: tuple[Table, ...] = ()
    # Further writes, which are not in `writes`.
    blocks: tuple[Block, ...] = ()

    @property
    def write_count(self) -> int:
        return len(self.writes) + sum(block.count for block in self.blocks)

    def unpacked_writes(self) -> list[Write]:
        """Return all its writes, with an object for each row of its blocks."""
        return self.writes + [write for block in self.blocks for write in block.writes()]

    def written_shards(self, span: Span | None = None) -> set[int]:
        """Return the shards that it writes to, or may write to within a span."""
        shards = {w.item.shard for w in self.writes if span is None or span.covers(w.item)}
        near = (b for b in self.blocks if span is None or span.meets(b.bounds))
        return shards.union(*(block.shards for block in near))


class Clock(Message):
    """Gives a council member's durable version, and its wall clock."""

    version: int
    wall_micros: int


class Votes(Message):
    """Votes yes to every vote unit but those at these positions."""

    refused: list[int]
    # A council member reads its clock once what it has accepted is prepared.
    clock: Clock | None = None
    # Those of the refused for which the replica's disk has no room.
    without_room: tuple[int, ...] = ()


class Prepare(Request[Votes]):
    """Vote on these vote units, and keep the accepted ones on disk until the decision."""

    commit: CommitId
    vote_units: list[VoteUnit]
    # Others are expected to make the majority, so there is no hurry.
    spare: bool = False


class Validate(Request[Votes]):
    """Make prepare's check alone, for a transaction that writes nothing."""

    vote_units: list[VoteUnit]


class Decision(Record, frozen=True):
    """Commit at `version`, without the transactions whose counters are `omitted`."""

    version: int
    omitted: tuple[int, ...] = ()
    # What is decided in an epoch's register, which is no commit's.
    catalog: Catalog | None = None
    # Each counter of automatic ids, with the highest id that the commit writes under it.
    ids: tuple[tuple[int, int], ...] = ()


ABORT = Decision(0)


class Apply(Message):
    """Apply a commit's decision, and free its locks."""

    commit: CommitId
    decision: Decision


class Abandon(Message):
    """The coordinator cannot learn the decision. Participants must ask the council themselves."""

    commit: CommitId


class Forwarded(Message):
    """Gives a forwarded transaction's version and results, or no version and its error."""

    version: int | None
    body: bytes


class Forward(Request[Forwarded]):
    """Run a transaction under an idempotency key. If it is BUSY, it has written nothing."""

    ops: bytes
    key: str
    digest: bytes
    # Either attempt commits above this version.
    since: int


class Contended(Message):
    """The sender has waited for a key, and is the node to which its transactions should come."""

    item: Item


# The council


class ReadClock(Request[Clock]):
    """Ask a council member for its clock."""


class RaiseClock(Request[Done]):
    """Raise a council member's clock to this version, on disk."""

    version: int


class Promised(Message):
    """Promises a ballot, and gives the decision that the member last accepted, if any."""

    accepted_ballot: int
    decision: Decision | None


class Promise(Request[Promised]):
    """Promise to accept no lower ballot for this commit. This is Paxos's first phase."""

    commit: CommitId
    ballot: int


class Accept(Request[Done]):
    """Accept this decision, unless a higher ballot is promised. This is Paxos's second phase."""

    commit: CommitId
    ballot: int
    decision: Decision
    spare: bool = False


class Forget(Message):
    """Every commit of this boot through `floor` is settled; with `earlier`, all earlier boots'."""

    floor: CommitId
    earlier: bool


class Unforgotten(Message):
    """Lists the commits of earlier boots for which a member still has a register."""

    commits: list[CommitId]


class Seal(Request[Unforgotten]):
    """Refuse the first ballot of this coordinator's earlier boots, and list what they left."""

    coordinator: str
    boot: int


class Floors(Struct):
    """Records what one coordinator has let the council forget."""

    # Boots below the first may start no more commits; those below the second are forgotten whole.
    sealed_below: int = 0
    forgotten_below: int = 0
    by_boot: dict[int, int] = {}


class CounterState(Record, frozen=True):
    """Says where a council member's counter of automatic ids stands."""

    # The highest id that an accepted commit wrote, and the highest that is granted or written.
    written: int
    mark: int
    # The member may have granted ids up to here before it last started.
    doubt: int


class AcceptorState(Message):
    """Gives a page of a member's registers: commit, promised ballot, accepted ballot, decision."""

    registers: list[tuple[CommitId, int, int, bytes | None]]
    clock: int
    floors: dict[str, Floors]
    counters: dict[int, CounterState]


class AskAcceptorState(Request[AcceptorState]):
    """Ask a council member for its clock, floors and counters, and its registers after this one."""

    after: CommitId


# Automatic ids. A node numbers these messages as it does its transactions.


class Reserved(Message):
    """Grants the ids that were asked for, and says where the counter stood."""

    before: CounterState


class ReserveIds(Request[Reserved]):
    """Grant every id from the counter's mark to `count` past the higher of it and `floor`."""

    id: TxnId
    counter: int
    floor: int
    count: int


class ReturnIds(Message):
    """The sender was granted these ids, and will never write them."""

    id: TxnId
    counter: int
    first: int
    last: int


class RaiseCounter(Request[Done]):
    """Raise a counter on disk, as a commit that wrote this id would."""

    counter: int
    written: int


class CounterStates(Message):
    """Gives all of a council member's counters."""

    states: dict[int, CounterState]


class ReadCounters(Request[CounterStates]):
    """Ask a council member for its counters."""


# Deadlocks


class Wanted(Record, frozen=True):
    """Describes a lock for people to read. Long keys are cut short."""

    table: int
    exclusive: bool
    key: bytes
    # If so, `key` is where it starts.
    is_span: bool = False
    end: bytes | None = None
    # It is a range of an index, or else a row's arrival in one.
    of_index: bool = False


class Wait(Record, frozen=True):
    """Says whom a transaction waits for: the lock's holders, and those ahead in its queue."""

    txn: TxnId
    age: int
    number: int
    holders: tuple[TxnId, ...]
    ahead: tuple[TxnId, ...]
    # Left out of the routine reports, which are many.
    wanted: Wanted | None = None


class Waits(Message):
    """Reports a replica's lock waits."""

    waits: list[Wait]


class ListWaits(Request[Waits]):
    """Ask a replica for its current waits, to confirm a deadlock."""


class BreakWait(Message):
    """Refuse this lock request if it is still waiting, since it is a deadlock's victim."""

    txn: TxnId
    number: int
    # From the victim on, each waits for the next.
    cycle: tuple[Wait, ...] = ()


# Monitoring


class OpenTransaction(Record, frozen=True):
    """Describes an open transaction for the activity listing."""

    txn: TxnId
    interactive: bool
    read_only: bool
    committing: bool
    seconds: float
    idle_seconds: float | None
    statement: str | None
    progress: StatementProgress | None


class Activity(Message):
    """Lists a node's oldest transactions, and its waits and deadlocks with their age in seconds."""

    transactions: list[OpenTransaction]
    waits: list[tuple[float, Wait]]
    unlisted: int
    deadlocks: list[tuple[float, tuple[Wait, ...]]]
    # Each has a table's id, the rows that are done, and how many there are.
    index_builds: list[tuple[int, int, int | None]]


class AskActivity(Request[Activity]):
    """Ask a node for its open transactions, lock waits and recent deadlocks."""


class Traffic(Message):
    """Counts each route's requests by bucket of latency, and the errors by code."""

    requests: dict[str, list[int]]
    errors: dict[str, int]
    clock_seconds: float


class AskTraffic(Request[Traffic]):
    """Ask a node for its counts of requests and errors."""


class Cancellation(Message):
    """Says whether a transaction was found, and whether it could be cancelled."""

    found: bool
    cancelled: bool


class CancelTransaction(Request[Cancellation]):
    """Roll back a transaction that the receiver coordinates, for an operator."""

    id: str


# Damage


class LossKind(Enum):
    """Says what damage has taken from a replica."""

    # A row, of which the replica cannot tell the versions up to `version`.
    ROW = "row"
    # Rows of a table and shard whose keys are not known.
    TABLE = "table"
    # Writes to a shard from after `version`, which may or may not have been made.
    RECENT = "recent"
    # An acknowledged write that some replicas had gone on without.
    UNDONE = "undone"
    # A row on which no majority of the replicas agrees.
    DISPUTED = "disputed"


class Loss(Record, frozen=True):
    """Records one loss. Its kind says what the item and the version mean."""

    kind: LossKind
    item: Item
    version: int


class LossReport(Message):
    """Counts a replica's losses of each kind, and lists the first few of each."""

    counts: dict[LossKind, int]
    first: list[Loss]


class AskLosses(Request[LossReport]):
    """Ask a replica for its losses, listing up to `most` of each kind."""

    most: int


class GiveUp(Request[Done]):
    """Take the rows that no replica has for deleted, and forget the other losses."""

    # A new snapshot's. Those before it may have had the rows.
    version: int
    # If given, only this table's rows.
    table: int | None = None


class Versions(Message):
    """Gives a row's versions, newest first. Those up to `rest` are still to be asked for."""

    changes: list[Change]
    tables: list[Table]
    rest: int | None
    horizon: int
    # The sender may have done without the version that was asked for, and yet lost nothing.
    may_be_collected: bool = False


class FetchVersions(Request[Versions]):
    """Ask for the versions of a row that the sender has lost."""

    item: Item
    through: int
    # No replica that is complete has the row. One that is behind must then give it up too.
    giving_up: bool = False


class Reinstated(Message):
    """Gives the places of the writes that were missing, and of those perhaps collected."""

    put_back: list[int]
    beyond_horizon: list[int]


class Reinstate(Request[Reinstated]):
    """Put back committed writes that the receiver is complete past, and has not logged."""

    changes: list[Change]
    tables: list[Table]


class Scrubbed(Message):
    """Says at which page a scrub goes on, or None at the end."""

    next: int | None


class Scrub(Request[Scrubbed]):
    """Check the checksums of a slice of pages."""

    start: int


class RowHashes(Message):
    """Gives a hash for each live row, or None for a lost one. `last` is None at the end."""

    hashes: list[tuple[Item, int | None]]
    last: Item | None


class HashRows(Request[RowHashes]):
    """Hash a page of the rows that follow an item, as of a version."""

    at: int
    after: Item


class Outvote(Request[Done]):
    """Lists the rows on which the receiver differs at a version: from a majority, or from some."""

    at: int
    wrong: list[Item]
    disputed: list[Item]


# Anti-entropy


class LogPage(Message):
    """Gives a page of the log. `entries` is None if they match the asker's digest."""

    entries: list[LogEntry] | None
    horizon: int
    complete: int
    # The entry after which the next page starts, unless this page is the last.
    resume: LogEntry | None = None


class CompareLog(Request[LogPage]):
    """Compare a page of the log with this digest, and send the entries if they differ."""

    shards: tuple[int, ...]
    after: LogEntry
    through: int
    digest: bytes
    # Whether to wait out what is prepared. Without that, the answer holds only what is applied.
    wait: bool = True
    # With these, only the writes to their rows and their markers count.
    tables: tuple[int, ...] | None = None


class Fetched(Message):
    """Gives the writes of the first `covered` entries, less those that have been collected."""

    changes: list[Change]
    covered: int
    horizon: int
    tables: list[Table]


class Fetch(Request[Fetched]):
    """Ask for the writes that these log entries name."""

    entries: list[LogEntry]
    only_deletes: bool = False


class Progress(Message):
    """Reports a node's state. `complete` says through which version each shard is on its disk."""

    complete: dict[int, int]
    lag_seconds: float | None
    # Every pinned shard that the node knows of, so that their replicas come to hear of them.
    pinned: list[int]
    # The pinned shards of which it has collected something.
    collected: list[int]
    # The members whose votes it cannot get.
    down: list[str]
    # It has settled what it had prepared before this run, and dropped what it no longer holds.
    ready: bool
    # As a member of a moving council, it has all that an old majority knew.
    has_acceptor_state: bool
    rows_copied: int
    boot: int
    # For each shard, the version through which it has seen that no peer has lost a write.
    audited: dict[int, int]
    losses: LossReport
    # In words, the latest damage that it has found.
    mended: str | None
    # How many pages of the comparison after an upgrade it has done, or -1 once that has ended.
    compared: int
    # The revision of the schema that last changed the indexes of its kv.
    kv_revision: int = 0
    # How long its disk takes to sync, and the nodes that it finds slow.
    sync_seconds: float = 0
    slow: list[str] = []
    # Of two reports from one boot, the later has the higher number.
    serial: int = 0


class AskProgress(Request[Progress]):
    """Ask a node how complete its replicas are."""


# A council member's boot, and how many changes it has seen in the nodes' reports since.
NewsMark = tuple[int, int]


class News(Message):
    """Passes on the nodes' reports that have changed, and says where to ask from next time."""

    reports: dict[str, Progress]
    mark: NewsMark


class AskNews(Request[News]):
    """Ask a council member for the reports that have changed since a mark."""

    after: NewsMark


class LogCount(Message):
    """Counts a page of the log, which ends at `last`, and estimates the size of each write."""

    entries: int
    last: LogEntry
    entry_bytes: int


class CountLog(Request[LogCount]):
    """Count these shards' entries in the next page of the log."""

    shards: tuple[int, ...]
    after: LogEntry
    through: int


class DiskUse(Record, frozen=True):
    """Describes a node's disk, in bytes."""

    # The database with its write-ahead log, and the part of the database that is in use.
    files: int
    used: int
    free: int
    # How much more it can store before it refuses growth.
    room: int
    is_low: bool
    is_full: bool
    shortens_history: bool


class Shortfall(Record, frozen=True):
    """Says what a replica lacks. A figure is None until it has been measured."""

    # The shards in which it is behind.
    shards: list[int]
    lacking_bytes: int | None
    # How fast that shrinks. It is negative if the replica is falling further behind.
    bytes_per_second: int | None
    awaits_room: bool


class Condition(Message):
    """Says how far a replica can be counted on."""

    disk: DiskUse
    shortfall: Shortfall
    losses: LossReport
    sync_seconds: float
    # How many shards it has a whole copy of.
    whole_shards: int
    # Why it has failed to sort the index that it is building.
    sort_failure: str | None = None


class AskCondition(Request[Condition]):
    """Ask a replica what it lacks, and how much room its disk has."""


# Table, key, shard, version.
CopyPlace = tuple[int, bytes, int, int]


class Copied(Message):
    """Gives a page of a copy, with the sender's marks for each shard. `last` is None at the end."""

    changes: list[Change]
    tables: list[Table]
    last: CopyPlace | None
    complete: list[int]
    horizon: list[int]


class Copy(Request[Copied]):
    """Ask for the next page of all that is stored of these shards."""

    shards: list[int]
    after: CopyPlace


class Hold(Message):
    """Names the oldest snapshot that the sender wants kept, if any."""

    version: int | None


# Queries. A query is named as a transaction is.


class Ran(Message):
    """Gives a report for each fragment, or what SQLite said of the one that failed."""

    reports: list[Report]
    error: str | None = None
    # SQLite refused the fragment's text, which is a bug in the planner.
    malformed: bool = False
    lacks_room: bool = False


class RunFragments(Request[Ran]):
    """Run a query's fragments as of a version."""

    query: TxnId
    at: int
    # The shards that the query will read here of each table, in its first request to this node.
    shards: dict[int, list[int]] | None
    parameters: dict[str, Any]
    fragments: list[Fragment]


class Chunk(Message):
    """Gives one chunk of a fragment's output. `data` is empty if the part has no chunks at all."""

    data: bytes
    last: bool


class Pull(Request[Chunk]):
    """Ask for one chunk of one part of a step's output."""

    query: TxnId
    step: int
    part: int
    number: int


class Spooled(Message):
    """Gives the bytes of output that a query's fragments have made so far."""

    size: int


class AskSpooled(Request[Spooled]):
    """Ask how far a query's fragments have got."""

    query: TxnId


class EndQuery(Message):
    """Drop all that is kept for a query."""

    query: TxnId


AnyMessage = (
    (Hello | SteppedAside | Adopt | Heartbeat | Refusal | Done)
    | (LockKeys | LockSpans | Granted | HandBack | Release | Reclaim)
    | (ReadItems | ReadStale | Rows | ReadSpan | Page | ReadRanges | RangePages | Repair)
    | (ReadChanges | ChangePage | AskTimers | Remaining | Backlog)
    | (Peek | ReadAtClock | RowsAtClock)
    | (Prepare | Validate | Votes | Apply | Abandon | Forward | Forwarded | Contended)
    | (ReadClock | Clock | RaiseClock | Promise | Promised | Accept | Forget | Seal | Unforgotten)
    | (AskAcceptorState | AcceptorState | Copy | Copied)
    | (ReserveIds | Reserved | ReturnIds | RaiseCounter | ReadCounters | CounterStates)
    | (Waits | ListWaits | BreakWait)
    | (AskActivity | Activity | AskTraffic | Traffic | CancelTransaction | Cancellation)
    | (CompareLog | LogPage | Fetch | Fetched | AskProgress | Progress | AskNews | News | Hold)
    | (AskLosses | LossReport | GiveUp | FetchVersions | Versions | Reinstate | Reinstated)
    | (CountLog | LogCount | AskCondition | Condition)
    | (Scrub | Scrubbed | HashRows | RowHashes | Outvote)
    | (RunFragments | Ran | Pull | Chunk | AskSpooled | Spooled | EndQuery)
)
