"""Fetches a recursion's rows in rounds, each of which asks the nodes for the rows of new keys.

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
from quorlite.query.execute.frontier import Frontier, semijoin_step
from quorlite.query.execute.loader import StepLoader
from quorlite.query.execute.trials import Trial, run_trial
from quorlite.query.parse.tokens import quoted
from quorlite.query.planner.chunks import unpack
from quorlite.query.planner.costs import ASK_KEY, COPY_ROW, REREAD_ROW, ROUND, SQLITE_STEP
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.plan import Delivery, FollowedTable, RecursionPlan, RecursionRound
from quorlite.query.planner.recursion_plan import whole_cost

# A trial may take some milliseconds, plus a few times what fetching its rows took.
TRIAL_STEPS = 200_000
TRIAL_STEPS_A_ROW = 500
# Forcing `semijoin` buys so many rounds beyond those that are worth it.
FORCED_ROUNDS = 100
# More keys than this are sorted and packed off the event loop.
QUICK_KEYS = 1000

# This holds the values that the recursion produced in some of its columns, by position.
_Reached = dict[int, set[SqlValue]]


@dataclass(eq=False)
class _TableProgress:
    """Tracks how much of one followed table has been fetched, and at what cost."""

    followed: FollowedTable
    frontiers: list[Frontier]
    # This is what asking by key has cost, beyond the rows that it brought.
    spent: float = 0
    whole: bool = False


class RecursionExecutor:
    """Fetches the rows that one recursive common table expression needs."""

    def __init__(
        self, plan: RecursionPlan, planner_input: PlannerInput, loader: StepLoader
    ) -> None:
        self._plan = plan
        self._recursion = plan.recursion
        self._input = planner_input
        self._loader = loader
        self._tables = [
            _TableProgress(followed, [Frontier(key_source) for key_source in followed.key_sources])
            for followed in sorted(plan.followed, key=lambda followed: followed.hops)
        ]
        self._inner = [
            t for t in self._tables if t.followed.reference.number in plan.recursion.references
        ]
        self._outer = [table for table in self._tables if table not in self._inner]
        self._followed = {followed.reference.number for followed in plan.followed}
        # This is what fetching has cost since the last trial, less what that trial cost.
        self._credit = 0.0

    async def run(self) -> None:
        """Fetch the recursion's own tables, and then those that its result is joined to."""
        started = self._loader.now()
        for table in self._tables:
            reference = table.followed.reference
            written = self._loader.own_writes.get(reference.relation.table.id, {})
            rows = [reference.relation.padded(row) for row in written.values() if row]
            self._add_row_keys(reference, self._input.slots[reference.number], rows)
        await self._seed()
        reached = await self._recurse()
        if self._outer:
            # Which of the last level's rows come within a LIMIT depends on their order.
            if self._recursion.limited:
                reached = None
            elif reached is None and not self._fetched_keys_are_exact():
                reached = await self._try_recursion()
            # A trial's keys replace those that rows have led to, which may have been too many.
            for table in self._outer if reached else ():
                table.frontiers = [
                    Frontier(f.key_source) if f.key_source.column else f for f in table.frontiers
                ]
            self._add_trial_keys(self._outer, reached)
            await self._fetch(self._outer, reached)
        self._plan.step.seconds = self._loader.now() - started

    async def _seed(self) -> None:
        """Run the recursion's initial SELECTs, to find the first keys."""
        frontiers = [
            (f, f.key_source.column) for f in _frontiers(self._tables) if f.key_source.column
        ]
        places = {place for _, column in frontiers for place in column.places}
        for seed in self._recursion.seeds:
            values = (await self._run_trial(seed, places)).values
            for frontier, column in frontiers:
                if values is None:
                    frontier.abandon()
                else:
                    frontier.add(value for place in column.places for value in values[place])

    async def _recurse(self) -> _Reached | None:
        """Fetch until nothing is missing. If a trial showed that, return what it reached."""
        inner = self._inner
        while not all(table.whole for table in inner):
            needs_trial = any(map(self._needs_trial, _frontiers(inner)))
            if not needs_trial and not any(f.waiting or f.abandoned for f in _frontiers(inner)):
                break
            reached = None
            if needs_trial or (self._recursion.bounded and self._credit >= 0):
                reached = await self._try_recursion(charged=needs_trial)
            self._add_trial_keys(inner, reached)
            if not await self._fetch(inner, reached):
                return reached
        return None

    def _needs_trial(self, frontier: Frontier) -> bool:
        """Whether a frontier can have keys that no fetched row has, which only a trial finds."""
        key_source = frontier.key_source
        elsewhere = any(origin.reference not in self._followed for origin in key_source.origins)
        return elsewhere or bool(key_source.column and key_source.column.computed)

    def _fetched_keys_are_exact(self) -> bool:
        """Whether the fetched rows give the outer tables just the keys that they need."""
        cut_short = self._recursion.bounded or any(table.whole for table in self._inner)
        return not cut_short and not any(map(self._needs_trial, _frontiers(self._outer)))

    def _add_trial_keys(self, tables: list[_TableProgress], reached: _Reached | None) -> None:
        """Add a trial's keys to the frontiers. With no result, abandon those that need one."""
        for frontier in _frontiers(tables):
            if reached is not None and frontier.key_source.column:
                frontier.add(reached[frontier.key_source.place])
            elif self._needs_trial(frontier):
                frontier.abandon()

    async def _try_recursion(self, charged: bool = False) -> _Reached | None:
        """Run the recursion on the rows so far, and return the keys that it reaches.

        The trial's cost is `charged` to the rounds if each of them needs one.
        """
        recursion = self._recursion
        places = sorted(
            {f.key_source.place for f in _frontiers(self._tables) if f.key_source.column}
        )
        if recursion.trial is None or not places:
            return None
        names = [f"c{place}" for place in range(len(recursion.columns))]
        results = (name if place in places else "0" for place, name in enumerate(names))
        trial = await self._run_trial(
            f'{recursion.trial}, "quorlite trial" ({", ".join(names)}) AS (SELECT * FROM '
            f'{quoted(recursion.name)}) SELECT {", ".join(results)} FROM "quorlite trial"',
            places,
        )
        self._credit = -SQLITE_STEP * trial.steps
        for table in self._inner if charged else ():
            table.spent += SQLITE_STEP * trial.steps
        return trial.values

    async def _run_trial(self, sql: str, places: Iterable[int]) -> Trial:
        scratch, most = self._loader.scratch, TRIAL_STEPS + TRIAL_STEPS_A_ROW * self._loader.rows
        return await scratch.run(run_trial, scratch, sql, self._input.parameters, [*places], most)

    async def _fetch(self, tables: list[_TableProgress], reached: _Reached | None) -> bool:
        """Run one round, and say whether there was anything to ask for."""
        this_round = RecursionRound(recursive=tables is self._inner)
        # A table that is joined to another comes after it, so a trial never finds it behind.
        for _, level in groupby(tables, lambda table: table.followed.hops):
            requests: list[tuple[_TableProgress, Delivery]] = []
            for table in (table for table in level if not table.whole):
                requests += await self._requests_for(table, reached, this_round, len(requests))
            if not requests:
                continue
            deliveries = [delivery for _, delivery in requests]
            steps = [delivery.step for delivery in deliveries]
            this_round.bytes += await self._loader.deliver(steps, deliveries, self._on_chunk)
            for table, delivery in requests:
                total, step = table.followed.step, delivery.step
                total.rows += step.rows
                total.bytes += step.bytes
                total.seconds += step.seconds
                this_round.rows += step.rows
        if not (this_round.keys or this_round.wholes):
            return False
        self._plan.add(this_round)
        self._credit += ROUND + COPY_ROW * this_round.rows
        return True

    async def _requests_for(
        self,
        table: _TableProgress,
        reached: _Reached | None,
        this_round: RecursionRound,
        number: int,
    ) -> list[tuple[_TableProgress, Delivery]]:
        """Build a table's steps for this round: by key, or for all the rest if that is cheaper."""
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
        worth += FORCED_ROUNDS * ROUND * self._plan.forced
        table.whole = any(f.abandoned for f in frontiers) or bool(wanted and table.spent > worth)
        if table.whole:
            wanted = [(frontiers[0], frontiers[0].asked)]
            this_round.wholes.append(reference.label)
        requests: list[tuple[_TableProgress, Delivery]] = []
        for frontier, keys in wanted:
            step_number = number + len(requests)
            arguments = (planner_input, frontier.key_source, keys, step_number, table.whole)
            if len(keys) > QUICK_KEYS:
                step = await self._loader.scratch.run(semijoin_step, *arguments)
            else:
                step = semijoin_step(*arguments)
            requests.append(
                (table, Delivery(step, reference, planner_input.slots[reference.number]))
            )
            if not table.whole:
                this_round.keys += len(keys)
                frontier.mark_asked(keys)
                table.spent += (
                    REREAD_ROW
                    * planner_input.table_rows(reference)
                    * (not frontier.key_source.indexed)
                )
        return requests

    def _on_chunk(self, delivery: Delivery, chunk: bytes) -> None:
        assert delivery.reference
        if any(not frontier.abandoned for frontier in _frontiers(self._tables)):
            self._add_row_keys(delivery.reference, delivery.slots, unpack(Form.ROWS, chunk))

    def _add_row_keys(
        self, reference: TableReference, slots: Sequence[int], rows: list[Values]
    ) -> None:
        for frontier in _frontiers(self._tables):
            for origin in frontier.key_source.origins:
                if origin.reference == reference.number and rows:
                    place = slots.index(origin.slot)
                    frontier.add(row[place] for row in rows)


def _frontiers(tables: list[_TableProgress]) -> list[Frontier]:
    """Return the frontiers of the tables that have not been fetched whole."""
    return [frontier for table in tables if not table.whole for frontier in table.frontiers]
