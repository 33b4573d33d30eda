"""Provides scratch databases, which have the real schema and only the rows that a statement needs.

They get a table's definition when a statement first needs it, unless one needs them all.
They live in the page cache and spill to a temporary file. Each has a purpose, since checking
constraints and recording changes would only slow a query down.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from enum import StrEnum
from functools import cache, partial
from typing import Any, Generic, NoReturn, TypeVar

import apsw
from msgspec import Struct

from quorlite.nodes.bulk_insert import in_one_transaction, insert_rows
from quorlite.nodes.sqlite import DISABLED, SQLITE_FAILURES, connect, define
from quorlite.protocol import limits
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.items import Values
from quorlite.protocol.runtime import Result, Workers
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import folded, quoted
from quorlite.query.schema.errors import translated
from quorlite.query.schema.model import Definition, Relation, Schema
from quorlite.query.schema.parts import SchemaPart
from quorlite.query.scratch import authorizer, metering
from quorlite.query.scratch.apart import ApartTables, sequence_table_sql
from quorlite.query.scratch.pragma_tables import PragmaAnswer, replace_pragma_tables
from quorlite.query.scratch.stored_rows import StoredRows
from quorlite.query.scratch.unlisted import Listings
from quorlite.query.scratch.worker import Arguments, Worker

CACHE_KIB = 8 * 1024
IDLE_PER_PURPOSE = 8
# The databases that compile statements have up to so many definitions together.
DEFINITIONS_AT_ONCE = 2048
# A statement that takes longer to compile holds up no other.
LONGEST_TURN_SECONDS = 1.0
# Past this, closing the database is a quicker way to empty it, and gives its file back.
REUSABLE_BYTES = 1 * limits.MIB
# SQLite holds a whole row in memory, so the longest value shrinks as a result gets wider.
ROW_BYTES = 512 * limits.MIB
# This table receives the rows of a join or an aggregate that the nodes have made.
JOINED = 'temp."quorlite joined"'
# These make a time function depend on a node's clock or time zone.
LOCAL_WORDS = ("now", "localtime", "utc", "subsec", "subsecond")
# This function of scratch databases gives its argument back, and fails if that is such a word.
FIXED_TIME = "quorlite_fixed_time"


class Purpose(StrEnum):
    """Says what a scratch database is set up for. The pool keeps each kind apart."""

    COMPILE = "compile"
    READ = "read"
    WRITE = "write"
    SEARCH = "search"
    # The write's own tables are real, and its triggers search virtual ones.
    TRIGGERS = "triggers"
    SPILL = "spill"


class ScratchDatabase(Worker):
    """Runs the user's SQL on the rows that have been loaded into it.

    Call any method that touches the connection through `run` or `defer`.
    """

    schema: Schema
    # Its borrower needs only this much of the schema.
    part: SchemaPart | None = None

    def __init__(
        self, purpose: Purpose, workers: Workers, longest_value: int, vfs: str | None = None
    ) -> None:
        cached = 0 if purpose is Purpose.COMPILE else 64
        vfs = vfs or (None if purpose in (Purpose.COMPILE, Purpose.READ) else metering.VFS)
        super().__init__(connect("", vfs=vfs, cached_statements=cached), workers)
        self.purpose = purpose
        self.reusable = True
        self.stored = StoredRows(self.connection, checking=purpose is not Purpose.READ)
        self.listings = Listings(self.connection, lambda: self.schema)
        self.apart_tables = ApartTables(self.connection, lambda: self.schema)
        # This SQLite lacks these functions, which have been defined only so that SQL compiles.
        self.stand_ins: set[str] = set()
        # The observer is told of everything that the user's SQL does, as it is compiled.
        self.observer: Callable[[int, str, str, str], None] | None = None
        # A borrower keeps here what it has set up on the connection, for the next one to use.
        self.equipment: Any = None
        # These are the values of last_insert_rowid(), changes() and total_changes(), if known.
        self.last_write: tuple[int, int, int] | None = None
        # While a write runs, this is the connection's own count of changes from before it.
        self.changes_before_write: int | None = None
        # These answer for the tables such as pragma_user_version that the statement names.
        self.pragmas: Mapping[str, PragmaAnswer] = {}
        self._longest_value = longest_value
        # Of these definitions it has those of these tables and views, which it created in order.
        self._definitions: Sequence[Definition] | None = None
        self._names: dict[str, None] = {}
        self._is_whole = False
        self._keeps_sequence_table = False
        self._cleanups: dict[str, None] = {}
        self._deferred: list[Callable[[], None]] = []
        self._guarding = self._altering = self.is_on_loop = False

    def defer(self, job: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Run a job ahead of the next one, which saves a trip to a thread."""
        self._deferred.append(partial(job, *arguments))

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        deferred, self._deferred = self._deferred, []
        if self.is_on_loop:
            return _after(deferred, job, *arguments)
        return await super().run(partial(_after, deferred, job, *arguments))

    def stay_on_loop(self, schema: Schema) -> None:
        """Run later jobs on the event loop, unless the database has yet to be set up.

        This is for a statement that takes less time than a trip to a thread.
        """
        has_part = not self.part or self.part.names <= self._names.keys()
        self.is_on_loop = self.reusable and has_part and self._definitions is schema.definitions

    def leave_loop(self) -> None:
        self.is_on_loop = False

    def start_over(self, schema: Schema) -> None:
        """Have the database emptied, and given this schema, before the next job runs."""
        self.schema = schema
        self._deferred, self.is_on_loop = [partial(self._adopt, schema)], False

    def _adopt(self, schema: Schema) -> None:
        """Create what is missing of the schema. The pool has seen to it that nothing is extra."""
        if self._definitions is None:
            self._set_up()
        # Emptying comes first, since the last statement's rows might not fit a new unique index.
        for cleanup in self._cleanups:
            self.connection.execute(cleanup)
        self._cleanups = {}
        part, names = self.part, self._names
        if self._definitions is not schema.definitions or (part and not part.names <= names.keys()):
            self._create_missing(schema)
        if schema.keeps_sequence_table and not self._keeps_sequence_table:
            self.execute(sequence_table_sql("main"))
            self._keeps_sequence_table = True

    def _create_missing(self, schema: Schema) -> None:
        self._is_whole |= self.part is None
        wanted = schema.places_of if self._is_whole or not self.part else self.part.names
        places = [p for name in wanted if name not in self._names for p in schema.places_of[name]]
        if self._definitions:
            added = range(len(self._definitions), len(schema.definitions))
            places += [p for p in added if folded(schema.definitions[p].table) in self._names]
        for definition in map(schema.definitions.__getitem__, sorted(places)):
            self.execute(definition.sql)
            self._names[folded(definition.table)] = None
        self._definitions = schema.definitions

    def fit(self, schema: Schema, part: SchemaPart | None) -> int:
        """Count the tables and views that the database has, or give -1 if it will not do.

        One that has grown a part at a time could not list the whole schema in its order.
        """
        is_partial = self._definitions is not None and not self._is_whole
        if is_partial and (not part or (part.siblings and not part.can_follow(list(self._names)))):
            return -1
        return len(self._names) if self.can_adopt(schema) else -1

    def can_adopt(self, schema: Schema) -> bool:
        """Say whether a schema only adds definitions to those that the database has."""
        if self._keeps_sequence_table and not schema.keeps_sequence_table:
            return False
        held = self._definitions or ()
        return held is schema.definitions or schema.definitions[: len(held)] == held

    def load(self, relation: Relation, slots: tuple[int, ...], rows: Sequence[Any]) -> None:
        """Add stored rows, of which these slots are given."""
        self._cleanups[f"DELETE FROM main.{quoted(relation.name)}"] = None
        self.stored.load(self.schema, relation, slots, rows)

    def create_joined(self, columns: str) -> None:
        """Create the table that receives the rows which the nodes have joined or aggregated."""
        self.execute(f"CREATE TABLE {JOINED} ({columns})")
        self._cleanups[f"DROP TABLE {JOINED}"] = None

    def load_joined(self, rows: list[Values]) -> None:
        with in_one_transaction(self.connection):
            insert_rows(self.connection, JOINED, rows)

    def load_whole(self, relation: Relation, rows: Iterable[Values]) -> None:
        """Add stored rows that have all their slots."""
        slots, whole = relation.slots, list(map(relation.padded, rows))
        if relation.places or max(map(len, whole), default=0) > len(slots):
            whole = [tuple(map(row.__getitem__, slots)) for row in whole]
        self.load(relation, slots, whole)

    def rows_of(self, relation: Relation, in_key_order: bool = False) -> Iterator[Values]:
        """Give a table's rows as replicas store them."""
        names = ", ".join(quoted(field.name) for field in relation.stored_fields)
        sql = f"SELECT {names} FROM main.{quoted(relation.name)}"
        if in_key_order:
            key = (
                f"{quoted(relation.by_slot[p.slot].name)} COLLATE {p.collation}"
                for p in relation.key
            )
            sql += f" ORDER BY {', '.join(key)}"
        return map(relation.in_slots, self.execute(sql))

    def close(self) -> None:
        self.connection.close()

    def guarded(self, width: int = 1, altering: bool = False) -> AbstractContextManager[None]:
        """Apply the authorizer and size limit to the user's SQL, and translate its errors.

        `width` is the number of columns in its rows.
        """
        return _Guard(self, min(self._longest_value, ROW_BYTES // (width or 1)), altering)

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """Let Quorlite's own SQL run in the midst of the user's."""
        guarding, self._guarding = self._guarding, False
        try:
            yield
        finally:
            self._guarding = guarding

    def firing(
        self, triggers: bool, foreign_keys: bool, recursive: bool
    ) -> AbstractContextManager[None]:
        """Turn triggers and foreign keys on for a block. Each switch expires all compiled SQL."""
        switches = [apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER] * triggers
        switches += [apsw.SQLITE_DBCONFIG_ENABLE_FKEY] * foreign_keys
        return self._switched_on(switches, triggers and recursive) if switches else nullcontext()

    @contextmanager
    def _switched_on(self, switches: list[int], recursive: bool) -> Iterator[None]:
        def turn(on: bool) -> None:
            for switch in switches:
                self.connection.config(switch, int(on))
            if recursive:
                self.connection.pragma("recursive_triggers", on)

        turn(True)
        try:
            yield
        finally:
            turn(False)

    def _set_up(self) -> None:
        connection = self.connection
        connection.execute(
            f"PRAGMA cache_size = -{CACHE_KIB}; PRAGMA journal_mode = MEMORY;"
            "PRAGMA foreign_keys = OFF; PRAGMA recursive_triggers = OFF;"
        ).fetchall()
        connection.limit(apsw.SQLITE_LIMIT_ATTACHED, 0)
        # Loading rows must fire nothing. Temporary triggers are not affected.
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
        connection.set_authorizer(self._authorize)
        define(connection, "last_insert_rowid", self._last_insert_rowid, 0)
        define(connection, "changes", lambda: self._of_last_write(1), 0)
        define(connection, "total_changes", self._total_changes, 0)
        # ALTER TABLE, which runs where statements are compiled, needs SQLite's pragma_quick_check.
        if self.purpose is not Purpose.COMPILE:
            replace_pragma_tables(connection, lambda: self.pragmas)
            self.listings.replace_table_list()
        self.listings.create_whole_schema()
        define(connection, FIXED_TIME, _fixed_time, 1, deterministic=True)
        define(connection, DISABLED, _disabled, deterministic=True)

    def _last_insert_rowid(self) -> int:
        own = self.changes_before_write is not None and self.connection.last_insert_rowid()
        return own or self._of_last_write(0)

    def _total_changes(self) -> int:
        before = self.changes_before_write
        return self._of_last_write(2) + (
            0 if before is None else self.connection.total_changes() - before
        )

    def _of_last_write(self, place: int) -> int:
        if self.last_write is None:
            raise Unsupported(
                "last_insert_rowid(), changes() and total_changes() belong to a connection, and "
                "this statement has none. Run it in the transaction that wrote, send `counters` "
                "with it, or use the write's own result."
            )
        return self.last_write[place]

    def _authorize(
        self,
        action: int,
        first: str | None,
        second: str | None,
        database: str | None,
        within: str | None,
    ) -> int:
        # SQLite tests an added column's constraints with this PRAGMA.
        own_check = self._altering and (action, first) == (apsw.SQLITE_PRAGMA, "quick_check")
        if own_check or not self._guarding:
            return apsw.SQLITE_OK
        if feature := authorizer.refusal(action, first or "", second or "", database or ""):
            raise Unsupported(f"{feature} is not supported.")
        if second == "ROWID":
            self.stored.check_rowid_is_known(first or "")
        if self.observer:
            self.observer(action, first or "", second or "", within or "")
        return apsw.SQLITE_OK


def _after(
    earlier: list[Callable[[], None]], job: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    for each in earlier:
        each()
    return job(*arguments)


class _Guard(Struct):
    """Guards a block. This and `_Loan` are classes since every statement enters them."""

    scratch: ScratchDatabase
    longest_value: int
    altering: bool
    limit_before: int = 0

    def __enter__(self) -> None:
        scratch = self.scratch
        self.limit_before = scratch.connection.limit(apsw.SQLITE_LIMIT_LENGTH, self.longest_value)
        scratch._guarding, scratch._altering = True, self.altering

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self.scratch._guarding = False
        self.scratch.connection.limit(apsw.SQLITE_LIMIT_LENGTH, self.limit_before)
        if isinstance(failure, SQLITE_FAILURES):
            raise translated(failure) from failure


def _disabled(*arguments: SqlValue) -> NoReturn:
    """Fail in place of a disabled expression, whose text is the first argument."""
    text = str(arguments[0] if arguments else "")[: limits.SHOWN_KEY_BYTES]
    raise SqlError(
        f"{text} is disabled, since it needs a function or collation that this SQLite lacks. Drop "
        "the index, constraint or column that has it, as `quorlite status` shows, or for a "
        "DEFAULT give the column a value."
    )


def _fixed_time(value: SqlValue) -> SqlValue:
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    if isinstance(text, str) and (word := text.partition("\0")[0].lower()) in LOCAL_WORDS:
        raise Unsupported(
            f"A time function of '{word}', whose value can change, is not supported in a "
            "materialized view."
        )
    return value


Kind = TypeVar("Kind", bound=ScratchDatabase)


class _Loan(Struct, Generic[Kind]):
    scratch: Kind
    give_back: Callable[[ScratchDatabase], None]

    def __enter__(self) -> Kind:
        return self.scratch

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self.scratch.reusable &= not isinstance(failure, SQLITE_FAILURES)
        self.scratch.when_idle(partial(self.give_back, self.scratch))
        if isinstance(failure, SQLITE_FAILURES):
            raise translated(failure) from failure


class ScratchPool:
    """Lends scratch databases, and keeps idle ones so that the schema need not be created again."""

    def __init__(self, workers: Workers, longest_value: int) -> None:
        self.workers = workers
        self._longest_value = longest_value
        self._idle: dict[Purpose, list[ScratchDatabase]] = {purpose: [] for purpose in Purpose}
        self._turns: dict[int, asyncio.Semaphore] = {}

    def borrow(
        self, purpose: Purpose, schema: Schema, part: SchemaPart | None = None
    ) -> AbstractContextManager[ScratchDatabase]:
        return self.borrow_kind(ScratchDatabase, purpose, schema, part)

    @asynccontextmanager
    async def to_compile(self, schema: Schema) -> AsyncIterator[ScratchDatabase]:
        """Lend a database that has the whole schema, for one brief job.

        Borrowers of a large schema take turns, since that is quicker than making one for each.
        """
        at_once = max(DEFINITIONS_AT_ONCE >> len(schema.definitions).bit_length(), 1)
        turns = self._turns.setdefault(at_once, asyncio.Semaphore(at_once))
        await turns.acquire()
        end_turn = cache(turns.release)
        timer = asyncio.get_running_loop().call_later(LONGEST_TURN_SECONDS, end_turn)
        try:
            with self.borrow(Purpose.COMPILE, schema) as scratch:
                yield scratch
        finally:
            timer.cancel()
            end_turn()

    def borrow_kind(
        self, kind: type[Kind], purpose: Purpose, schema: Schema, part: SchemaPart | None = None
    ) -> AbstractContextManager[Kind]:
        """Lend an empty database with this schema. It goes back once its last job has ended."""
        idle = self._idle[purpose]
        scratch = _take_best(idle, schema, part) or kind(purpose, self.workers, self._longest_value)
        assert isinstance(scratch, kind)
        scratch.start_over(schema)
        scratch.part, scratch.pragmas = part, {}
        return _Loan(scratch, self._give_back)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().connection.close()

    def _give_back(self, scratch: ScratchDatabase) -> None:
        idle = self._idle[scratch.purpose]
        unusable = scratch.stopped or scratch.stored.any_relaxed or scratch.stand_ins
        if not scratch.reusable or unusable:
            scratch.close()
            return
        idle.append(scratch)
        if len(idle) > IDLE_PER_PURPOSE:
            idle.pop(0).connection.close()


def _take_best(
    idle: list[ScratchDatabase], schema: Schema, part: SchemaPart | None
) -> ScratchDatabase | None:
    """Take the database that lacks least of a schema. Others may suit other connections."""
    if idle and idle[-1].schema is schema and idle[-1].fit(schema, part) >= 0:
        return idle.pop()
    fit, place = max(((each.fit(schema, part), n) for n, each in enumerate(idle)), default=(-1, 0))
    return idle.pop(place) if fit >= 0 else None
