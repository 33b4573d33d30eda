"""Which tables are fetched by following a recursion, and by which of their columns."""

from collections.abc import Iterator
from dataclasses import replace

from quorlite.query.expressions import ColumnRef
from quorlite.query.loop_order import leads_an_index
from quorlite.query.plan import COPY_ROW, ROUND, Feed, Followed, Step, Walk
from quorlite.query.problem import Problem
from quorlite.query.recursion import Match, Recursion
from quorlite.query.scope import Use

_ANY = (int, float, str, bytes)


def walks_of(problem: Problem, insisted: bool) -> list[Walk]:
    walks: list[Walk] = []
    for recursion in problem.shape.recursions:
        followed = _followed(rest_of(problem, walks), recursion)
        recurses = any(each.use.number in recursion.uses for each in followed)
        if recurses and (insisted or any(whole_cost(problem, f.use) > ROUND for f in followed)):
            walks.append(Walk(recursion, followed, insisted, _summary(recursion, followed)))
    return walks


def rest_of(problem: Problem, walks: list[Walk]) -> Problem:
    """What is left to plan. Its rows are fetched first."""
    taken = {followed.use for walk in walks for followed in walk.followed}
    return replace(problem, uses=[use for use in problem.uses if use not in taken])


def whole_cost(problem: Problem, use: Use, fetched: int = 0) -> float:
    width = problem.row_width(use, problem.slots[use.number])
    return max(problem.rows(use) - fetched, 0) * (COPY_ROW + width)


def _followed(problem: Problem, recursion: Recursion) -> list[Followed]:
    """Grown from the recursion outwards, by the join that is the quickest to look up."""
    free = {use.number for use in problem.uses} - problem.opaque - problem.keyed.keys()
    # A statement that reads its own changes can reach rows that no replica's rows lead to.
    if not problem.changing.isdisjoint(recursion.uses):
        return []
    free -= problem.changing
    hops: dict[int, int] = {}
    found: list[Followed] = []

    def candidates() -> Iterator[tuple[list[Feed], int]]:
        for join in recursion.joins:
            feeds = [feed for match in join if (feed := _feed(problem, recursion, match))]
            if len(feeds) == len(join):
                yield feeds, 0
        for link in problem.links:
            if link.source.use in hops:
                indexed = _is_indexed(problem, link.target, link.collation)
                feed = Feed(link.target, link.collation, indexed, frozenset([link.source]), _ANY)
                yield [feed], hops[link.source.use] + 1

    def merit(candidate: tuple[list[Feed], int]) -> tuple[bool, bool]:
        feeds, _ = candidate
        # A column that every step only copies says little about which rows come next.
        moving = (f.origins or (f.column and f.column.computed) for f in feeds)
        return all(moving), all(feed.indexed for feed in feeds)

    while open_ones := [c for c in candidates() if c[0][0].target.use in free]:
        feeds, distance = max(open_ones, key=merit)
        use = problem.shape.uses[feeds[0].target.use]
        free.remove(use.number)
        hops[use.number] = distance
        found.append(Followed(use, feeds, distance, _step(problem, recursion, use, feeds)))
    return found


def _feed(problem: Problem, recursion: Recursion, match: Match) -> Feed | None:
    """SQLite compares by an affinity and a collation that it infers for the recursion's column.

    Its rules for that differ between versions, so a key is trusted only if none could matter.
    """
    place, target = match
    column, stored = recursion.columns[place], problem.shape.field_of(target)
    like = [problem.shape.field_of(other) for other in column.typed_like or ()]
    alike = column.typed_like is not None and all(
        _family(other.affinity) == _family(stored.affinity)
        and other.collation in ("BINARY", stored.collation)
        for other in like
    )
    kinds: tuple[type, ...]
    if alike:
        kinds = (str, bytes) if stored.affinity == "TEXT" else _ANY
    elif stored.affinity in ("TEXT", "BLOB"):
        return None
    else:
        kinds = (int,)
    return Feed(
        target,
        stored.collation,
        _is_indexed(problem, target, stored.collation),
        frozenset(column.origins),
        kinds,
        place,
        column,
        may_round=not alike or stored.affinity == "REAL",
    )


def _family(affinity: str) -> str:
    return "INTEGER" if affinity == "NUMERIC" else affinity


def _is_indexed(problem: Problem, column: ColumnRef, collation: str) -> bool:
    return leads_an_index(problem.shape.uses[column.use], column.slot, collation)


def _step(problem: Problem, recursion: Recursion, use: Use, feeds: list[Feed]) -> Step:
    """Stands in EXPLAIN for all that is fetched of a use. Its estimate is the most there can be."""

    def test(feed: Feed) -> str:
        if feed.column:
            return f"{problem.named(feed.target)} is among {recursion.name}.{feed.column.name}"
        return f"{problem.named(feed.target)} is among {problem.named(min(feed.origins))}"

    slots, rows = problem.slots[use.number], problem.rows(use)
    title = f"fetch {problem.described(use)} if {' or '.join(map(test, feeds))}"
    step = Step(title, "", problem.sites.reads(use, slots), estimated_rows=rows)
    step.estimated_bytes = problem.sites.delivery_bytes(
        problem.sites.shares(use), rows * problem.row_width(use, slots)
    )
    return step


def _summary(recursion: Recursion, followed: list[Followed]) -> Step:
    steps = [each.step for each in followed]
    return Step(
        f"semijoin in rounds: follow {recursion.name}, to at most the whole tables",
        "",
        dict.fromkeys(sorted({site for step in steps for site in step.reads}), ()),
        steps,
        estimated_rows=sum(step.estimated_rows for step in steps),
        estimated_bytes=sum(step.estimated_bytes for step in steps),
    )
