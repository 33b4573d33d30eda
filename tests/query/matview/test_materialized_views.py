"""Materialized views: exact values, transactions, locks, and changes of schema."""

import asyncio

import pytest

from quorlite.protocol.errors import ConstraintViolation, SqlError, TooLarge, Unsupported
from quorlite.query.matview import groups
from quorlite.query.write import backfill
from quorlite.query.write.sweeper import SWEEP_SECONDS
from support import simulated, sql, still_waiting

TABLE = "CREATE TABLE t (id INTEGER PRIMARY KEY, g, x)"
QUERY = "SELECT g, count(*) AS n, sum(x) AS total, min(x), count(DISTINCT x) FROM t GROUP BY g"
VIEW = f"CREATE MATERIALIZED VIEW v AS {QUERY}"
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


async def agreed(via):
    """The view's rows, which are its query's."""
    rows = await via.rows("SELECT * FROM v ORDER BY 1")
    assert rows == await via.rows(f"{QUERY} ORDER BY 1")
    return rows


@simulated()
async def test_sums_keep_no_trace_of_what_has_left_them(sim):
    n1 = sim["n1"]
    await n1.script(TABLE, "CREATE MATERIALIZED VIEW v (s, a) AS SELECT sum(x), avg(x) FROM t")
    infinity = (await n1.rows("SELECT 9e999"))[0][0]
    for statement, expected in [
        ("SELECT 1", [None, None]),
        ("INSERT INTO t (x) VALUES (1), ('2'), (NULL)", [3, 1.5]),
        ("INSERT INTO t (x) VALUES (0.1), (1e300)", [1e300, 2.5e299]),
        ("DELETE FROM t WHERE x = 1e300", [3.1, 3.1 / 3]),
        ("INSERT INTO t (x) VALUES (1.5e308), (1.5e308)", [infinity, infinity]),
        ("UPDATE t SET x = 9e999 WHERE x = 1.5e308", [infinity, infinity]),
        ("INSERT INTO t (x) VALUES (-9e999)", [None, None]),
        ("DELETE FROM t WHERE typeof(x) = 'real'", [3, 1.5]),
        ("INSERT INTO t (x) VALUES ('abc')", [3.0, 1.0]),
        ("DELETE FROM t", [None, None]),
    ]:
        await n1.sql(statement)
        assert repr(await n1.rows("SELECT s, a FROM v")) == repr([expected]), statement


@simulated()
async def test_a_write_that_would_make_the_query_fail_is_refused(sim):
    n1 = sim["n1"]
    await n1.script(
        TABLE,
        VIEW,
        "CREATE MATERIALIZED VIEW days AS SELECT date(g), max(g -> 'a') FROM t WHERE id < 0 "
        "GROUP BY 1",
        f"INSERT INTO t VALUES (1, 1, {2**63 - 1})",
    )
    for row, error, message in [
        ("2, 1, 1", SqlError, r"integer overflow \(in materialized view v\)"),
        ("-1, '{', 1", SqlError, r"malformed JSON \(in materialized view days\)"),
        ("-1, 'NOW', 1", Unsupported, "time function of 'now'"),
        ("2, zeroblob(5000), 1", TooLarge, "GROUP BY may have 4,096 bytes"),
        ("2, 2, zeroblob(5000)", TooLarge, r"min\(\) or max\(\) may have 4,096 bytes"),
    ]:
        with pytest.raises(error, match=message):
            await n1.sql(f"INSERT INTO t VALUES ({row})")
    # Only what is committed or read has to fit.
    txn = await n1.begin(sql("INSERT INTO t VALUES (2, 1, 1)"))
    with pytest.raises(SqlError, match="integer overflow"):
        await txn.sql("SELECT * FROM v")
    await txn.commit(sql("INSERT INTO t VALUES (3, 1, -5)"))
    assert await n1.rows("SELECT n, total FROM v") == [[3, 2**63 - 5]]


@simulated()
async def test_a_group_is_spelled_as_some_row_of_it_is(sim):
    n1 = sim["n1"]
    await n1.script(
        TABLE,
        "CREATE MATERIALIZED VIEW v AS SELECT g, max(x) FROM t GROUP BY g COLLATE NOCASE",
    )
    for kept, expected in [(1, "[['a', 1]]"), (2, "[['A', 1.0]]")]:
        await n1.sql("REPLACE INTO t VALUES (1, 'a', 1), (2, 'A', 1.0)")
        assert await n1.rows("SELECT count(*) FROM v") == [[1]]
        await n1.sql("DELETE FROM t WHERE id <> ?", [kept])
        assert repr(await n1.rows("SELECT * FROM v")) == expected


@simulated()
async def test_a_failed_request_takes_back_its_changes_to_the_view(sim):
    await sim["n1"].script(TABLE, VIEW)
    txn = await sim["n1"].begin(sql("INSERT INTO t VALUES (1, 'a', 5)"))
    for read in ("SELECT 1", "SELECT * FROM v", "SELECT * FROM v WHERE g = 'a'"):
        with pytest.raises(ConstraintViolation):
            await txn.run(
                sql("INSERT INTO t VALUES (2, 'a', 1)"),
                sql(read),
                sql("INSERT INTO t VALUES (3, 'b', 1), (1, 'b', 1)"),
            )
    await txn.sql("EXPLAIN ANALYZE INSERT INTO t VALUES (9, 'a', 1)")
    await txn.sql("INSERT INTO t VALUES (4, 'a', 7)")
    assert await txn.rows("SELECT total FROM v WHERE g = 'a'") == [[12]]
    await txn.commit(sql("INSERT INTO t VALUES (5, 'a', 7)"))
    assert await agreed(sim["n2"]) == [["a", 3, 19, 5, 2]]


@simulated()
async def test_a_writer_holds_no_group_until_it_commits(sim):
    await sim["n1"].script(TABLE, VIEW)
    one = await sim["n1"].begin(sql("INSERT INTO t VALUES (1, 'a', 1)"))
    other = await sim["n2"].begin(sql("INSERT INTO t VALUES (2, 'b', 1)"))
    await one.sql("INSERT INTO t VALUES (3, 'b', 2)")
    await other.sql("INSERT INTO t VALUES (4, 'a', 2)")
    await asyncio.gather(one.commit(), other.commit())
    assert await agreed(sim["n3"]) == [["a", 2, 3, 1, 2], ["b", 2, 3, 1, 2]]


@simulated()
async def test_writers_of_popular_groups_queue_without_deadlocks(sim, monkeypatch):
    monkeypatch.setattr(groups, "INLINE_BYTES", 40)
    await sim["n1"].script(TABLE, VIEW)

    async def write(number):
        # Unlike a single request, this is not run again after a deadlock.
        txn = await sim[sim.names[number % 3]].begin()
        for step in range(3):
            group = (number + step * (-1) ** number) % 3
            await txn.sql("INSERT INTO t VALUES (?, ?, ?)", [3 * number + step, group, number])
        await txn.commit()

    await asyncio.gather(*map(write, range(18)))
    assert [row[1] for row in await agreed(sim["n1"])] == [18, 18, 18]


@simulated()
async def test_each_member_of_a_convoy_has_its_own_version_of_the_view(sim):
    n1, insert = sim["n1"], "INSERT INTO t VALUES (?, 'a', ?)"
    await n1.script(TABLE, VIEW)
    first = await n1.sql(insert, [0, 0])
    answers = await asyncio.gather(*[n1.sql(insert, [n, n]) for n in range(1, 9)])
    versions = sorted(answer["version"] for answer in answers)
    assert versions == list(range(versions[0], versions[0] + 8))
    for count, version in enumerate([first["version"], *versions], 1):
        page = await n1.request("GET", f"/v1/backup/rows?version={version}&table=v")
        assert page["rows"][0][1] == count
    # A member whose group would overflow fails alone.
    outcomes = await asyncio.gather(
        *[n1.sql(insert, [n, x]) for n, x in [(10, 1), (11, 2**63 - 1), (12, 1)]],
        return_exceptions=True,
    )
    assert [isinstance(outcome, SqlError) for outcome in outcomes] == [False, True, False]
    assert await agreed(n1) == [["a", 11, 38, 0, 9]]


@simulated()
async def test_the_next_extreme_is_found_without_the_base_table(sim):
    n1 = sim["n1"]
    await n1.script(
        TABLE,
        "CREATE MATERIALIZED VIEW v AS SELECT min(x), max(x), count(DISTINCT x) FROM t",
        f"{NUMBERS.format(300)} INSERT INTO t SELECT i, 0, i FROM n",
    )
    # A scan of the table would wait for this.
    holder = await sim["n2"].begin(sql("SELECT * FROM t WHERE id = 150 FOR UPDATE"))
    await n1.sql("DELETE FROM t WHERE id IN (1, 2, 300)")
    assert await n1.rows("SELECT * FROM v") == [[3, 299, 297]]
    await holder.commit(sql("DELETE FROM t"))
    assert await n1.rows("SELECT * FROM v") == [[None, None, 0]]


@simulated(nodes=5)
async def test_writers_with_an_old_schema_keep_a_new_view_up(sim):
    await sim["n1"].sql(TABLE)
    for number, name in enumerate(sim.names):
        await sim[name].sql("INSERT INTO t VALUES (?, 'a', 1)", [number])
    writer = await sim["n2"].begin(sql("INSERT INTO t VALUES (10, 'a', 2)"))
    creating = await still_waiting(sim["n1"].sql(VIEW))
    await writer.commit()
    await creating
    await sim["n3"].sql("INSERT INTO t VALUES (?, 'a', 1)", [11])
    await sim["n4"].sql("DELETE FROM t WHERE id = 0")
    assert await agreed(sim["n5"]) == [["a", 6, 7, 1, 2]]
    await sim["n1"].sql("DROP MATERIALIZED VIEW v")
    # A view that was still kept up would overflow.
    await sim["n3"].sql(f"INSERT INTO t VALUES (12, 'a', {2**63 - 1})")


@pytest.mark.long
@simulated(nodes=5, transaction_rows=60, history_seconds=1)
async def test_a_view_larger_than_a_transaction_is_filled_on_the_side(sim, monkeypatch):
    monkeypatch.setattr(backfill, "BACKFILL_ROWS", 20)
    monkeypatch.setattr(groups, "INLINE_BYTES", 40)
    n1 = sim["n1"]
    await n1.sql(TABLE)
    for start in (0, 50):
        await n1.sql(
            f"{NUMBERS.format(50)} INSERT INTO t SELECT i + {start}, 0, i + {start} FROM n"
        )
    await (await n1.begin(sql(VIEW))).rollback()
    txn = await n1.begin(sql(VIEW), sql("DELETE FROM t WHERE id = 1"))
    assert await txn.rows("SELECT * FROM v") == [[0, 99, 5049, 2, 99]]
    await txn.commit()
    assert await agreed(sim["n2"]) == [[0, 99, 5049, 2, 99]]
    await n1.sql("DROP MATERIALIZED VIEW v")
    await asyncio.sleep(SWEEP_SECONDS + 4)
    for name in sim.names:
        listed = sim.node(name).database.execute("SELECT count(*) FROM tables WHERE id > 100")
        assert listed.fetchone() == (1,)


@simulated()
async def test_what_a_view_allows_of_itself_and_its_table(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, g, x, spare)",
        VIEW,
        "CREATE MATERIALIZED VIEW IF NOT EXISTS v AS SELECT count(*) FROM t",
        "CREATE MATERIALIZED VIEW w AS SELECT x / 60 AS minute FROM t GROUP BY minute",
        "CREATE MATERIALIZED VIEW twice AS SELECT g COLLATE NOCASE, g FROM t "
        "GROUP BY g COLLATE NOCASE, g",
        "DROP MATERIALIZED VIEW twice",
        "DROP MATERIALIZED VIEW IF EXISTS absent",
    )
    for statement, message in [
        (VIEW, "already exists"),
        ("INSERT INTO v (g) VALUES (1)", "cannot modify v because it is a materialized view"),
        ("UPDATE v SET n = 1", "cannot modify v"),
        ("DELETE FROM v", "cannot modify v"),
        ("DROP TABLE v", "use DROP MATERIALIZED VIEW"),
        ("DROP VIEW v", "use DROP MATERIALIZED VIEW"),
        ("DROP MATERIALIZED VIEW t", "t is not a materialized view"),
        ("DROP MATERIALIZED VIEW absent", "no such view"),
        ("REFRESH MATERIALIZED VIEW v", "always up to date"),
        ("ALTER TABLE v ADD c", "Altering the materialized view v"),
        ("ALTER TABLE v RENAME TO u", "Altering the materialized view v"),
        ("CREATE UNIQUE INDEX i ON v (n)", "index that is unique"),
        ("DROP TABLE t", "view v depends on t"),
        ("ALTER TABLE t RENAME TO u", "view v depends on t"),
        ("ALTER TABLE t RENAME g TO h", "view v depends on t"),
        ("ALTER TABLE t DROP x", "view v depends on t"),
        ("ALTER TABLE t ADD minute", "view w depends on t"),
        ("CREATE MATERIALIZED VIEW u (a, b) AS SELECT count(*) FROM t", "expected 2 columns"),
        ("CREATE MATERIALIZED VIEW u AS SELECT max(y) FROM t", r"column: y \(line 1, column 42"),
        ("CREATE MATERIALIZED VIEW u AS SELECT max(x + ?) FROM t", "param"),
        (f"CREATE TABLE u (\n-- {VIEW}\ng)", "copy of a materialized view"),
    ]:
        with pytest.raises((SqlError, Unsupported), match=message):
            await n1.sql(statement, [1] * statement.count("?"))
    await n1.script(
        "INSERT INTO t VALUES (1, 'a', 1, 0)",
        "ALTER TABLE t DROP spare",
        "ALTER TABLE t ADD other DEFAULT 3",
        "CREATE INDEX by_total ON v (total)",
        "ANALYZE",
        "INSERT INTO t VALUES (2, 'a', 2, 0)",
    )
    assert await agreed(sim["n2"]) == [["a", 2, 3, 1, 2]]
    assert await n1.rows("SELECT id, n FROM t JOIN v ON total = other") == [[1, 2]]
    await n1.atomic(
        sql("DELETE FROM t"),
        *(sql(f"DROP MATERIALIZED VIEW {v}") for v in "vw"),
        sql("DROP TABLE t"),
    )
    assert await n1.rows("SELECT name FROM sqlite_master") == []


@simulated()
async def test_other_shapes_are_refused_by_name(sim):
    await sim["n1"].script(TABLE, VIEW, "CREATE VIEW plain AS SELECT * FROM t")
    for query, name in [
        ("SELECT count(*) FROM t, t u", "A join"),
        ("SELECT count(*)", "A query without FROM"),
        ("SELECT g FROM t", "neither GROUP BY nor an aggregate"),
        ("VALUES (1)", "VALUES"),
        ("WITH u AS (SELECT 1) SELECT count(*) FROM t", "WITH"),
        ("SELECT count(*) FROM t UNION SELECT 1", "UNION"),
        ("SELECT DISTINCT count(*) FROM t", "SELECT DISTINCT"),
        ("SELECT g FROM t GROUP BY g HAVING count(*) > 1", "HAVING"),
        ("SELECT g FROM t GROUP BY g ORDER BY g", "ORDER BY"),
        ("SELECT g FROM t GROUP BY g LIMIT 1", "LIMIT"),
        ("SELECT count(*) FROM t WHERE x IN (SELECT 1)", "A subquery"),
        ("SELECT count(*) FROM (SELECT * FROM t)", "A subquery"),
        ("SELECT count(*) FROM json_each('[]')", "A table-valued function"),
        ("SELECT count(*) FROM kv", "Reading kv"),
        ("SELECT count(*) FROM sqlite_master", "Reading sqlite_master"),
        ("SELECT count(*) FROM v", "Reading another view"),
        ("SELECT count(*) FROM plain", "Reading another view"),
        ("SELECT * FROM t GROUP BY id", r"SELECT \*"),
        ("SELECT x, count(*) FROM t GROUP BY g", "GROUP BY g, which is not a result column"),
        ("SELECT g, x FROM t GROUP BY g", "The column x, which is not in GROUP BY"),
        ("SELECT sum(x) / count(*) FROM t", "An expression over an aggregate"),
        ("SELECT group_concat(x) FROM t", r"group_concat\(\)"),
        ("SELECT sum(DISTINCT x) FROM t", r"sum\(DISTINCT\)"),
        ("SELECT sum(x) OVER () FROM t", "A window function"),
        ("SELECT sum(x) FILTER (WHERE g) FROM t", "FILTER"),
        ("SELECT count(*) FROM t WHERE abs(random()) > 1", r"random\(\)"),
        ("SELECT max(CAST(changes() AS TEXT)) FROM t", r"changes\(\)"),
        ("SELECT count(*) FROM t WHERE x > CURRENT_DATE", "CURRENT_DATE"),
        ("SELECT count(*) FROM t WHERE x > date('now', '-1 day')", "'now'"),
        ("SELECT count(*) FROM t WHERE x > strftime('%s')", r"strftime\(\) of the present"),
        ("SELECT max(date(x, 'localtime')) FROM t", "'localtime'"),
        ('SELECT count(*) FROM t WHERE g = "a"', "double quotes"),
        ('SELECT "a" AS a FROM t GROUP BY 1', "double quotes"),
    ]:
        with pytest.raises(Unsupported, match=f"{name}.* not supported in a materialized view"):
            await sim["n1"].sql(f"CREATE MATERIALIZED VIEW u AS {query}")
