"""Small tables are never worth joining on the nodes, so here the planner is misled into it."""

import os
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
from random_queries import QueryMaker, terms_of
from random_schemas import SURVIVING_PLACEMENTS, Dice, create_index, create_table, fill
from simulated_twins import simulated_twins

from quorlite.query.planner import broadcast_semijoins, choose, join_plan

DATABASES = int(os.environ.get("QUORLITE_EXAMPLES", 3))
# The first database is one of the quick tests, as all are if their number has been chosen.
SEEDS = [
    pytest.param(n, marks=[pytest.mark.long] * (0 < n < DATABASES <= 3)) for n in range(DATABASES)
]
QUERIES = 30


@pytest.fixture(autouse=True, params=["semijoins_from_tables", "semijoins_from_stream"])
def eager_planner(monkeypatch, request):
    def free_semijoins(*arguments):
        semijoins = getattr(broadcast_semijoins, request.param)(*arguments)
        return (replace(s, kept=0, keys=0, bytes=0, work=0) for s in semijoins)

    monkeypatch.setattr(choose, "is_small", lambda _: False)
    monkeypatch.setattr(choose, "JOINING_HANDICAP", 0)
    monkeypatch.setattr(choose, "JOINING_HANDICAP_BYTES", 0)
    monkeypatch.setattr(join_plan, request.param, free_semijoins)


def subquery_test(maker, outer, alias):
    dice = maker.dice
    table = dice.pick(maker.tables)
    inner, negation = terms_of(table, alias), dice.maybe(0.4, "NOT ")
    conditions = [maker.condition(inner, 0)] * dice.chance(0.3)
    conditions += [maker.equality(outer, inner)] * dice.chance(0.6)
    rest = f"FROM {table.name} {alias} WHERE {' AND '.join(conditions) or 1}"
    tested, given = (dice.pick((terms[0], dice.pick(terms))) for terms in (outer, inner))
    grouping = dice.maybe(0.4 * given.plain, f"GROUP BY {given.sql} HAVING count(*) > 1")
    return dice.pick(
        (
            f"{negation}EXISTS (SELECT * {rest})",
            f"{tested.sql} {negation}IN (SELECT {given.sql} {rest} {grouping})",
            f"(SELECT count({given.sql}) {rest}) % 2",
        )
    )


def query(maker):
    dice = maker.dice
    first, *others = (dice.pick(maker.tables) for _ in range(dice.between(1, 3)))
    sources, scope, last = f"{first.name} a", terms_of(first, "a"), terms_of(first, "a")
    for alias, table in zip("bc", others, strict=False):
        last = terms_of(table, alias)
        sources += f" {dice.maybe(0.4, 'LEFT')} JOIN {table.name} {alias}"
        sources += f" ON {maker.equality(scope, last)}"
        scope = scope + last
    conditions = [subquery_test(maker, scope, f"s{n}") for n in range(dice.between(0, 2))]
    conditions += [maker.condition(terms_of(first, "a"), 0)] * dice.chance(0.6)
    sql = (
        f"SELECT quote({dice.pick(scope).sql}) AS k, count({dice.pick(last).sql}) AS n "
        f"FROM {sources} {'WHERE' * bool(conditions)} {' AND '.join(conditions)} GROUP BY 1"
    )
    return f"SELECT n, min(k) FROM ({sql}) GROUP BY n" if dice.chance(0.2) else sql


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_subqueries_and_outer_joins(seed):
    dice = Dice(Random(seed))
    with simulated_twins(seed) as twins:
        tables = []
        while len(tables) < 3:
            table, sql = create_table(dice, f"t{len(tables)}", SURVIVING_PLACEMENTS)
            if not twins.check(sql).error:
                tables.append(table)
                for statement in (create_index(dice, table, f"i{len(tables)}"), *fill(dice, table)):
                    twins.check(statement)
        for _ in range(QUERIES):
            maker = QueryMaker(dice, tables)
            sql = query(maker)
            twins.check(sql, maker.params, strategies=(None, "broadcast", "repartition"))


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_equalities_in_a_chain(seed):
    """A chain implies others only where it keeps to one collation, and converts nothing."""
    dice = Dice(Random(seed))
    kinds = ("TEXT", "TEXT COLLATE NOCASE", "TEXT COLLATE NOCASE", "BLOB", "INT", "REAL")
    values = ("'a'", "'A'", "'b'", "'B'", "1", "1.0", "'1'", "'1.0'", "2", "NULL")
    with simulated_twins(seed) as twins:
        for name in "abcd":
            columns = ", ".join(f"k{n} {kind}" for n, kind in enumerate(kinds))
            placing = dice.maybe(0.5, f"WITH ({dice.pick(SURVIVING_PLACEMENTS)})")
            count = dice.pick((3, 8, 20))
            rows = (", ".join(dice.pick(values) for _ in kinds) for _ in range(count))
            twins.script(
                f"CREATE TABLE {name} ({columns}) {placing}",
                *(
                    f"CREATE INDEX {name}{k} ON {name} ({k})"
                    for k in dice.some(["k0", "k1", "k4"], 3)
                ),
                f"INSERT INTO {name} VALUES ({'), ('.join(rows)})",
            )
        for _ in range(QUERIES):
            alike = dice.pick(((0, 1, 2, 3), (1, 2), (4, 5), range(len(kinds))))
            chain = [f"{name}.k{dice.pick(alike)}" for name in dice.random.sample("abcd", 4)]
            equalities = [" = ".join(dice.random.sample(pair, 2)) for pair in pairwise(chain)]
            select = "SELECT count(*), sum(a.k4) FROM a, b, c, d WHERE "
            expected = twins.ask_sqlite(select + " AND ".join(equalities))
            for strategy in (None, "broadcast", "repartition"):
                actual = twins.ask_cluster(select + " AND ".join(equalities), (), strategy)
                assert actual.rows == expected.rows, (equalities, strategy)
