"""Following a recursion in rounds, each of which asks the nodes for the rows of its new keys.

The rounds only decide which rows to fetch. The user's own statement then runs on them, so its
order, limits and types are SQLite's. They stop when one of two things shows that nothing is
missing: every key that a fetched row leads to has been asked for, or the recursion itself has been
tried on the rows so far and reached no other key. The first ends on any cycle, and the second
respects the recursion's conditions, such as a bound on its depth.

Trials are run only as often as fetching has paid for them, and a table whose rounds have cost as
much as its remaining rows would is fetched whole. So the work stays in proportion to the job.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from quorlite.protocol.fragments import Form
from quorlite.protocol.items import Values
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.scope import TableReference
from quorlite.query.execute.early_runs import EarlyRun, try_out
from quorlite.query.execute.frontier import Frontier, asking_step
from quorlite.query.execute.loader import StepLoader
from quorlite.query.parse.tokens import quoted
from quorlite.query.planner.chunks import unpack
from quorlite.query.planner.costs import ASK_KEY, COPY_ROW, REREAD_ROW, ROUND, SQLITE_STEP
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.plan import Delivery, FollowedTable, RecursionPlan, RecursionRound
from quorlite.query.planner.recursion_plan import whole_cost

# What a trial may take: some milliseconds, and a few times what fetching its rows took.
TRIAL_STEPS = 200_000
TRIAL_STEPS_A_ROW = 500
# Forcing `semijoin` buys so many rounds beyond those that are worth it.
FORCED_ROUNDS = 100
# More keys than this are sorted and packed off the event loop.
QUICK_KEYS = 1000

# The values that the recursion has in some of its columns, by place.
_Reached = dict[int, set[SqlValue]]


@dataclass(eq=False)
class _Table:
    followed: FollowedTable
    frontiers: list[Frontier]
    # What asking by key has cost, beyond the rows that it brought.
    spent: float = 0
    whole: bool = False


class RecursionExecutor:
    def __init__(
        self, walk: RecursionPlan, planner_input: PlannerInput, loader: StepLoader
    ) -> None:
        self._walk = walk
        self._recursion = walk.recursion
        self._input = planner_input
        self._loader = loader
        self._tables = [
            _Table(followed, [Frontier(key_source) for key_source in followed.key_sources])
            for followed in sorted(walk.followed, key=lambda followed: followed.hops)
        ]
        self._inner = [
            t for t in self._tables if t.followed.reference.number in walk.recursion.references
        ]
        self._outer = [table for table in self._tables if table not in self._inner]
        self._followed = {followed.reference.number for followed in walk.followed}
        # What fetching has cost since the last trial, less what that trial cost.
        self._credit = 0.0

    async def run(self) -> None:
        started = self._loader.now()
        for table in self._tables:
            reference = table.followed.reference
            written = self._loader.own_writes.get(reference.relation.table.id, {})
            rows = [reference.relation.padded(row) for row in written.values() if row]
            self._offer(reference, self._input.slots[reference.number], rows)
        await self._seed()
        reached = await self._recurse()
        if self._outer:
            # Which of the last level's rows come within a LIMIT depends on their order.
            if self._recursion.limited:
                reached = None
            elif reached is None and not self._offers_are_exact():
                reached = await self._try()
            # A trial's keys replace those that rows have led to, which may have been too many.
            for table in self._outer if reached else ():
                table.frontiers = [
                    Frontier(f.key_source) if f.key_source.column else f for f in table.frontiers
                ]
            self._learn(self._outer, reached)
            await self._fetch(self._outer, reached)
        self._walk.step.seconds = self._loader.now() - started

    async def _seed(self) -> None:
        frontiers = [
            (f, f.key_source.column) for f in _frontiers(self._tables) if f.key_source.column
        ]
        places = {place for _, column in frontiers for place in column.places}
        for seed in self._recursion.seeds:
            values = (await self._try_out(seed, places)).values
            for frontier, column in frontiers:
                if values is None:
                    frontier.lose()
                else:
                    frontier.offer(value for place in column.places for value in values[place])

    async def _recurse(self) -> _Reached | None:
        """Gives what the recursion reaches, if it was a trial that ended the rounds."""
        inner = self._inner
        while not all(table.whole for table in inner):
            blind = any(map(self._is_blind, _frontiers(inner)))
            if not blind and not any(f.waiting or f.lost for f in _frontiers(inner)):
                break
            reached = None
            if blind or (self._recursion.bounded and self._credit >= 0):
                reached = await self._try(charged=blind)
            self._learn(inner, reached)
            if not await self._fetch(inner, reached):
                return reached
        return None

    def _is_blind(self, frontier: Frontier) -> bool:
        """Whether it can have keys that no fetched row has."""
        key_source = frontier.key_source
        elsewhere = any(origin.reference not in self._followed for origin in key_source.origins)
        return elsewhere or bool(key_source.column and key_source.column.computed)

    def _offers_are_exact(self) -> bool:
        cut_short = self._recursion.bounded or any(table.whole for table in self._inner)
        return not cut_short and not any(map(self._is_blind, _frontiers(self._outer)))

    def _learn(self, tables: list[_Table], reached: _Reached | None) -> None:
        for frontier in _frontiers(tables):
            if reached is not None and frontier.key_source.column:
                frontier.offer(reached[frontier.key_source.place])
            elif self._is_blind(frontier):
                frontier.lose()

    async def _try(self, charged: bool = False) -> _Reached | None:
        """A trial is `charged` to the rounds if each of them needs one."""
        recursion = self._recursion
        places = sorted(
            {f.key_source.place for f in _frontiers(self._tables) if f.key_source.column}
        )
        if recursion.trial is None or not places:
            return None
        names = [f"c{place}" for place in range(len(recursion.columns))]
        results = (name if place in places else "0" for place, name in enumerate(names))
        trial = await self._try_out(
            f'{recursion.trial}, "quorlite trial" ({", ".join(names)}) AS (SELECT * FROM '
            f'{quoted(recursion.name)}) SELECT {", ".join(results)} FROM "quorlite trial"',
            places,
        )
        self._credit = -SQLITE_STEP * trial.steps
        for table in self._inner if charged else ():
            table.spent += SQLITE_STEP * trial.steps
        return trial.values

    async def _try_out(self, sql: str, places: Iterable[int]) -> EarlyRun:
        scratch, most = self._loader.scratch, TRIAL_STEPS + TRIAL_STEPS_A_ROW * self._loader.rows
        return await scratch.run(try_out, scratch, sql, self._input.parameters, [*places], most)

    async def _fetch(self, tables: list[_Table], reached: _Reached | None) -> bool:
        """One round. Says whether there was anything to ask for."""
        this = RecursionRound(recursive=tables is self._inner)
        # A table that is joined to another comes after it, so a trial never finds it behind.
        for _, level in groupby(tables, lambda table: table.followed.hops):
            asks: list[tuple[_Table, Delivery]] = []
            for table in (table for table in level if not table.whole):
                asks += await self._asks(table, reached, this, len(asks))
            if not asks:
                continue
            deliveries = [delivery for _, delivery in asks]
            steps = [delivery.step for delivery in deliveries]
            this.bytes += await self._loader.deliver(steps, deliveries, self._on_chunk)
            for table, delivery in asks:
                total, step = table.followed.step, delivery.step
                total.rows += step.rows
                total.bytes += step.bytes
                total.seconds += step.seconds
                this.rows += step.rows
        if not (this.keys or this.wholes):
            return False
        self._walk.add(this)
        self._credit += ROUND + COPY_ROW * this.rows
        return True

    async def _asks(
        self, table: _Table, reached: _Reached | None, this: RecursionRound, number: int
    ) -> list[tuple[_Table, Delivery]]:
        planner_input, reference, frontiers = self._input, table.followed.reference, table.frontiers
        wanted = [
            (
                f,
                f.next_keys(
                    reached[f.key_source.place] if reached and f.key_source.column else None
                ),
            )
            for f in frontiers
        ]
        wanted = [(frontier, keys) for frontier, keys in wanted if keys]
        table.spent += sum(ROUND + ASK_KEY * len(keys) for _, keys in wanted)
        worth = whole_cost(planner_input, reference, table.followed.step.rows)
        worth += FORCED_ROUNDS * ROUND * self._walk.forced
        table.whole = any(f.lost for f in frontiers) or bool(wanted and table.spent > worth)
        if table.whole:
            wanted = [(frontiers[0], frontiers[0].asked)]
            this.wholes.append(reference.label)
        asks: list[tuple[_Table, Delivery]] = []
        for frontier, keys in wanted:
            arguments = (planner_input, frontier.key_source, keys, number + len(asks), table.whole)
            if len(keys) > QUICK_KEYS:
                step = await self._loader.scratch.run(asking_step, *arguments)
            else:
                step = asking_step(*arguments)
            asks.append((table, Delivery(step, reference, planner_input.slots[reference.number])))
            if not table.whole:
                this.keys += len(keys)
                frontier.mark_asked(keys)
                table.spent += (
                    REREAD_ROW
                    * planner_input.table_rows(reference)
                    * (not frontier.key_source.indexed)
                )
        return asks

    def _on_chunk(self, delivery: Delivery, chunk: bytes) -> None:
        assert delivery.reference
        if any(not frontier.lost for frontier in _frontiers(self._tables)):
            self._offer(delivery.reference, delivery.slots, unpack(Form.ROWS, chunk))

    def _offer(self, reference: TableReference, slots: Sequence[int], rows: list[Values]) -> None:
        for frontier in _frontiers(self._tables):
            for origin in frontier.key_source.origins:
                if origin.reference == reference.number and rows:
                    place = slots.index(origin.slot)
                    frontier.offer(row[place] for row in rows)


def _frontiers(tables: list[_Table]) -> list[Frontier]:
    """Those that still matter."""
    return [frontier for table in tables if not table.whole for frontier in table.frontiers]
