"""Answers integrity_check and quick_check, by testing every row against its table's definition.

The checksums of pages and the agreement of replicas are for `quorlite verify`. What that or any
read has found to be lost is reported here too.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

from xxhash import xxh3_128_intdigest

from quorlite.coordinator.snapshot import Snapshot
from quorlite.protocol.errors import DataLost, SqlError
from quorlite.protocol.items import Item, Span, Values
from quorlite.protocol.messages import Progress
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import holders_in
from quorlite.query.parse.tokens import folded, quoted
from quorlite.query.schema.errors import ROW_FAILURES
from quorlite.query.schema.model import Relation, Unique
from quorlite.query.schema.relaxing import Relaxed
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import Purpose, ScratchDatabase, ScratchPool
from quorlite.query.scratch.pragma_tables import PragmaAnswer
from quorlite.query.write.backfill import Fill

DEFAULT_PROBLEMS = 100
MOST_PROBLEMS = 10_000
_COUNT = re.compile(r"[+-]?[0-9]{1,9}")


class IntegrityCheck:
    """Reads tables as a query would, one at a time, and lists what is wrong with them."""

    def __init__(
        self,
        session: StatementSession,
        pool: ScratchPool,
        fill: Fill,
        reports: Mapping[str, Progress],
    ) -> None:
        self._session = session
        self._pool = pool
        self._fill = fill
        self._reports = reports

    async def run(self, argument: str | None, with_entries: bool) -> PragmaAnswer:
        """Check the table that the argument names, or else all of them."""
        await self._session.hold_schema()
        found = {
            name: await self._problems_of(self._session.schema.relations[name], with_entries)
            for name in self._tables_for(argument)
        }
        damage = [
            f"node {node} has lost data to damage; `quorlite verify` says what"
            for node, report in sorted(self._reports.items())
            if report.losses.counts
        ]

        def answer(asked: str | None) -> list[Values]:
            problems = [*damage, *(p for name in self._tables_for(asked) for p in found[name])]
            count = int(asked) if asked and _COUNT.fullmatch(asked) else 0
            return [(p,) for p in problems[: count if count > 0 else DEFAULT_PROBLEMS] or ["ok"]]

        return answer

    def _tables_for(self, argument: str | None) -> list[str]:
        schema = self._session.schema
        if argument is None or _COUNT.fullmatch(argument):
            # Every schema has kv, which is the cluster's own database's.
            return [n for n in schema.relations if n != "kv" or schema is self._session.shared]
        name = folded(argument)
        if name not in (*schema.relations, *schema.views, "sqlite_master", "sqlite_schema"):
            raise SqlError(f"no such table: {argument}")
        return [name] * (name in schema.relations)

    async def _problems_of(self, relation: Relation, with_entries: bool) -> list[str]:
        session = self._session
        is_stale = session.schema.base_of(relation).table.id in session.schema.stale
        # Derived data that is being rebuilt, or is disabled, is used by nothing.
        if relation.derivation and (is_stale or relation.disabled):
            return []
        uniques = relation.uniques if with_entries and not is_stale else ()
        columns = ", ".join(quoted(field.name) for field in relation.stored_fields)
        try:
            with self._pool.borrow(Purpose.READ, session.schema) as scratch:
                scratch.reusable = False
                await self._fill(scratch, f"SELECT {columns} FROM {quoted(relation.name)}")
                await session.verify()
                problems = await scratch.run(lambda: list(_broken_rows(scratch, relation)))
                expected = await scratch.run(_digests_of_rows, scratch, relation, uniques)
            for unique in uniques:
                if await self._digest_of_entries(relation, unique) != expected[unique.table.id]:
                    problems.append(
                        f"the entries of {unique.name} do not match the rows of {relation.name}; "
                        "REINDEX mends them"
                    )
        except DataLost as lost:
            return [f"{relation.name} cannot be read: {lost.message}"]
        return problems

    async def _digest_of_entries(self, relation: Relation, unique: Unique) -> int:
        """Sum up a constraint's stored entries. The table's lock keeps them from changing."""
        session, span, digest = self._session, Span(unique.table.id), 0
        writes = [] if isinstance(session.txn, Snapshot) else session.txn.writes_in(span)
        own = {write.item: write.values for write in writes}

        def total(entries: Iterable[tuple[Item, Values | None]]) -> int:
            return sum(
                _hash(e, row) for e, values in entries for row in holders_in(relation, values)
            )

        snapshot = Snapshot(session.cluster, await session.version())
        groups = session.cluster.placement.groups_of(relation.shards)
        async for page in snapshot.scan(span, False, None, groups):
            digest += total((c.item, c.row.values) for c in page if c.item not in own)
        return digest + total(own.items())


def _broken_rows(scratch: ScratchDatabase, relation: Relation) -> Iterator[str]:
    """Describe the loaded rows that break a constraint, in SQLite's words where it has them."""
    relaxed, table = scratch.stored.relaxed(relation), quoted(relation.name)
    scratch.connection.pragma("ignore_check_constraints", False)
    try:
        lines = Counter(
            line for [line] in scratch.execute(f"PRAGMA main.quick_check({MOST_PROBLEMS})")
        )
        # A relaxed table has its NOT NULLs as CHECKs, each of which SQLite has just counted.
        required = [f for f in relation.fields if f.not_null and Relaxed.NOT_NULL in relaxed]
        for field in required:
            nulls = scratch.execute(
                f"SELECT count(*) FROM {table} WHERE {quoted(field.name)} ISNULL"
            )
            lines[f"NULL value in {relation.name}.{field.name}"] = min(nulls.get, MOST_PROBLEMS)
        if required and not relation.has_checks:
            del lines[f"CHECK constraint failed in {relation.name}"]
        del lines["ok"]
        yield from lines.elements()
    except ROW_FAILURES as failure:
        yield f"a row of {relation.name} fails its definition: {failure}"
    if relaxed & (Relaxed.UNIQUE | Relaxed.PRIMARY) and not relation.disabled_keys:
        yield f"non-unique entry in an index of {relation.name}"


def _digests_of_rows(
    scratch: ScratchDatabase, relation: Relation, uniques: tuple[Unique, ...]
) -> Counter[int]:
    """Sum up the entries that the rows should have, for each constraint."""
    digests: Counter[int] = Counter()
    with closing(RowKeys(relation, uniques)) as keys:
        for row in scratch.rows_of(relation) if uniques else ():
            item, *entries = keys.items(row)
            for entry in entries:
                digests[entry.table] += _hash(entry, item)
    return digests


def _hash(entry: Item, holder: Item) -> int:
    return xxh3_128_intdigest(len(entry.key).to_bytes(4) + entry.key + holder.key)
