"""Writes that outgrow a transaction, and are run on disk and staged."""

import asyncio
import json

import msgspec
import pytest

from quorlite.coordinator.transaction import Transaction
from quorlite.dbapi._row_memory import RowMemory
from quorlite.nodes import layout
from quorlite.protocol.answers.data import OverwrittenRows, ShownRows
from quorlite.protocol.catalog import BUILT_IN_TABLES, SCHEMA
from quorlite.protocol.errors import (
    Cancelled,
    Conflict,
    ConstraintViolation,
    DiskFull,
    NotFound,
    TooLarge,
)
from quorlite.query.execute import row_tracker
from quorlite.query.scratch import metering
from quorlite.query.write.staging import StagedTables
from quorlite.query.write.sweeper import SWEEP_SECONDS
from support import Cluster, put, restore, simulated, sql, still_waiting

MOST, ROWS = 40, 100
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
TABLE = "CREATE TABLE t (id INTEGER PRIMARY KEY, x INT, code TEXT UNIQUE)"
FILL = f"{NUMBERS.format(ROWS)} INSERT INTO t SELECT i, 0, 'c' || i FROM n"
TOTALS = "SELECT count(*), sum(x) FROM t"
ON = {"foreign_keys": True}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=3, transaction_rows=MOST, spill_rows=2000, spill_bytes=2**24) as sim:
        yield sim


def shared(scenario):
    """Run a scenario through a node of the shared cluster, which has only the filled table `t`."""

    async def start(via):
        listed = "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid DESC"
        names = [name for [name] in await via.rows(listed) if name != "sqlite_sequence"]
        drops = [f"DROP {'MATERIALIZED VIEW' if n == 'v' else 'TABLE'} {n}" for n in names]
        await via.atomic(*(sql(s, settings={"foreign_keys": False}) for s in [*drops, TABLE, FILL]))

    def test(cluster):
        cluster.run(start(cluster["n1"]))
        cluster.run(scenario(cluster["n2"]))

    return test


def stored_tables(sim):
    stores = (sim.node(name).replica.store for name in sim.names)
    return [len(store.tables.keys() - BUILT_IN_TABLES.keys()) for store in stores]


def pause_staging(monkeypatch):
    """Hold every statement just after it has filled a table, until the second event is set."""
    reached, go_on, fill = [], [], StagedTables.fill

    async def paused(*arguments):
        await fill(*arguments)
        reached.append(True)
        while not go_on:
            await asyncio.sleep(0.01)

    monkeypatch.setattr(StagedTables, "fill", paused)
    return reached, go_on


@shared
async def test_an_update_of_every_row_keeps_its_past_and_its_unique_values(via):
    answer = await via.sql("UPDATE t SET x = id, code = 'd' || id RETURNING x")
    assert answer["changes"] == len(answer["rows"]) == ROWS
    assert await via.rows(TOTALS) == [[ROWS, 5050]]
    assert await via.rows(TOTALS, as_of=answer["version"] - 1) == [[ROWS, 0]]
    assert await via.rows("SELECT id FROM t WHERE code IN ('c7', 'd8')") == [[8]]
    with pytest.raises(ConstraintViolation, match=r"t\.code"):
        await via.sql("INSERT INTO t (code) VALUES ('d9')")
    with pytest.raises(ConstraintViolation, match=r"t\.code"):
        await via.sql("UPDATE t SET x = 0, code = iif(id = 99, 'd100', code)")
    assert await via.rows(TOTALS) == [[ROWS, 5050]]


@pytest.mark.long
@shared
async def test_deleted_ids_are_not_given_again(via):
    assert (await via.sql("DELETE FROM t WHERE id > 30"))["changes"] == 70
    assert (await via.sql("INSERT INTO t (x) VALUES (1)"))["last_insert_id"] == 101
    await via.sql("DELETE FROM t WHERE id = 101")
    mixed = f"{NUMBERS.format(60)} INSERT INTO t (id) SELECT iif(i = 2, 102, NULL) FROM n"
    assert (await via.sql(mixed))["last_insert_id"] == 161
    answer = await via.sql("DELETE FROM t")
    assert (answer["changes"], answer["stats"]["rows_read"] < MOST) == (90, True)
    await via.sql(f"{NUMBERS.format(50)} INSERT INTO t (x) SELECT i FROM n")
    assert await via.rows("SELECT min(id), max(id) FROM t") == [[162, 211]]


@pytest.mark.long
@shared
async def test_an_upsert_and_a_table_made_from_a_query(via):
    upsert = "INSERT INTO t (code) SELECT 'c' || (id + 50) FROM t WHERE 1 "
    await via.sql(upsert + "ON CONFLICT (code) DO UPDATE SET x = 2")
    await via.sql("CREATE TABLE u AS SELECT * FROM t")
    assert await via.rows("SELECT count(*), sum(x), max(id) FROM u") == [[150, 100, 150]]


@shared
async def test_a_transaction_reads_and_undoes_its_large_writes(via):
    txn = await via.begin(sql("UPDATE t SET x = 7 WHERE id = 1"), sql("DELETE FROM t WHERE id = 2"))
    await txn.run(sql("UPDATE t SET x = x + 1"), sql("SAVEPOINT s"), sql("DELETE FROM t"))
    assert await txn.rows(f"SELECT changes(), * FROM ({TOTALS})") == [[99, 0, None]]
    await txn.run(sql("ROLLBACK TO s"), sql("INSERT INTO t (x) VALUES (1000)"))
    with pytest.raises(ConstraintViolation):
        await txn.sql("UPDATE t SET code = id % 90")
    assert await txn.rows(TOTALS) == [[100, 1106]]
    assert await via.rows(TOTALS) == [[ROWS, 0]]
    await txn.commit()
    assert await via.rows("SELECT sum(x), max(id) FROM t") == [[1106, 101]]


@pytest.mark.long
@shared
async def test_or_fail_keeps_the_rows_before_the_failure(via):
    with pytest.raises(ConstraintViolation):
        await via.sql("UPDATE OR FAIL t SET x = 1, code = iif(id = 95, 'c96', code)")
    assert await via.rows(TOTALS) == [[ROWS, 94]]


@pytest.mark.long
@shared
async def test_a_cascade_fires_triggers_and_keeps_views_right(via):
    await via.script(
        "CREATE TABLE c (id INTEGER PRIMARY KEY, t INT REFERENCES t ON DELETE CASCADE)",
        "CREATE TABLE log (name TEXT PRIMARY KEY)",
        f"{NUMBERS.format(200)} INSERT INTO c SELECT i, 1 + (i > 190) FROM n",
        "CREATE TRIGGER g AFTER DELETE ON c WHEN old.id % 50 = 0 "
        "BEGIN INSERT INTO log VALUES (old.id); END",
        "CREATE MATERIALIZED VIEW v AS SELECT t, count(*), max(id) FROM c GROUP BY t",
    )
    with pytest.raises(ConstraintViolation, match="REPLACE would delete rows of t"):
        await via.sql("REPLACE INTO t VALUES (1, 0, 'c1')")
    answer = await via.sql("DELETE FROM t WHERE id = 1")
    assert answer["changes"] == 1
    assert await via.rows("SELECT * FROM v") == [[2, 10, 200]]
    after = f"after={answer['version'] - 1}"
    watched = await via.request("GET", f"/v1/changes?table=log&{after}")
    assert [len(commit["changes"]) for commit in watched["commits"]] == [3]
    for table in "cv":
        with pytest.raises(NotFound, match="by a large write"):
            await via.request("GET", f"/v1/changes?table={table}&{after}")
    await via.script("DELETE FROM c WHERE id = 200", "INSERT INTO log VALUES ('last')")
    assert await via.rows("SELECT * FROM v") == [[2, 9, 199]]
    assert await via.rows("SELECT count(DISTINCT rowid) FROM log") == [[5]]
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await via.sql("INSERT INTO c (t) SELECT id - 1 FROM t")


@pytest.mark.long
@shared
async def test_a_watcher_is_told_of_a_table_that_appears_with_staged_rows(via):
    version = (await via.sql("CREATE TABLE u AS SELECT * FROM t"))["version"]
    with pytest.raises(NotFound, match="appeared at version"):
        await via.request("GET", f"/v1/changes?table=u&after={version - 1}")


@pytest.mark.long
@shared
async def test_deferred_keys_are_judged_at_the_commit(via):
    await via.script(
        "CREATE TABLE c (t INT REFERENCES t DEFERRABLE INITIALLY DEFERRED)",
        "INSERT INTO c SELECT id FROM t",
    )
    for missing in (1, ROWS):
        emptied = sql(f"UPDATE t SET id = id + 1000 * (id <= {missing})")
        with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
            await via.atomic(emptied)
        await via.atomic(emptied, sql("UPDATE t SET id = id % 1000"))
    assert await via.rows("PRAGMA foreign_key_check") == []
    await via.sql("INSERT INTO c VALUES (0)", settings={"foreign_keys": False})
    await via.sql("UPDATE c SET t = t WHERE t > 0")
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await via.sql("UPDATE c SET t = t")


@pytest.mark.long
@shared
async def test_a_migration_rebuilds_a_table_in_one_transaction(via):
    await via.script("CREATE TABLE c (t INT REFERENCES t)", "INSERT INTO c VALUES (5)")
    txn, off = await via.begin(), {"foreign_keys": False}
    for step in (
        "CREATE TABLE new (id INTEGER PRIMARY KEY AUTOINCREMENT, x TEXT NOT NULL, code)",
        "INSERT INTO new SELECT id, x + id, code FROM t",
        "DROP TABLE t",
        "ALTER TABLE new RENAME TO t",
        "ALTER TABLE t ADD y DEFAULT 3",
        "UPDATE t SET y = y + 1",
        "CREATE INDEX by_x ON t (x)",
        "CREATE UNIQUE INDEX by_code ON t (code)",
        "PRAGMA foreign_key_check",
    ):
        assert await txn.rows(step, settings=off) == []
    await txn.commit()
    assert await via.rows("SELECT * FROM t WHERE x = '5' OR code = 'c6' ORDER BY id") == [
        [5, "5", "c5", 4],
        [6, "6", "c6", 4],
    ]
    assert await via.rows("SELECT * FROM sqlite_sequence") == [["t", ROWS]]


@pytest.mark.long
@shared
async def test_runaway_writes_meet_a_limit_of_size(via):
    await via.sql("CREATE TABLE u (a PRIMARY KEY, b) WITHOUT ROWID")
    for write, limit in [
        ("INSERT INTO t (x) SELECT i FROM n", "spill_rows"),
        ("INSERT OR IGNORE INTO u SELECT i, zeroblob(50000) FROM n", "spill_bytes"),
        ("INSERT INTO u SELECT i, zeroblob(50000) FROM n ORDER BY 1 DESC", "spill_bytes"),
        ("INSERT INTO kv SELECT i, zeroblob(50000) FROM n", "spill_bytes"),
    ]:
        with pytest.raises(TooLarge, match=limit) as refusal:
            await via.sql(f"{ENDLESS} {write}")
        assert refusal.value.limit == limit
    assert await via.rows(f"SELECT *, (SELECT count(*) FROM u) FROM ({TOTALS})") == [[ROWS, 0, 0]]


@pytest.mark.long
@shared
async def test_kv_and_many_small_statements_keep_the_limit_of_a_transaction(via):
    await via.sql("CREATE TRIGGER g AFTER UPDATE ON t BEGIN INSERT INTO kv VALUES (new.id, 1); END")
    for write in ("INSERT INTO kv SELECT id, 1 FROM t", "UPDATE t SET x = 1"):
        with pytest.raises(TooLarge, match="keys of kv"):
            await via.sql(write)
    with pytest.raises(TooLarge, match="split it"):
        await via.atomic(*(sql(f"DELETE FROM t WHERE id BETWEEN {n} AND {n}") for n in range(99)))
    assert await via.rows(TOTALS) == [[ROWS, 0]]


@pytest.mark.long
@shared
async def test_rows_that_break_a_unique_constraint_are_not_written_again(via):
    await restore(via, "INSERT INTO t VALUES (500, 0, 'c1')")
    with pytest.raises(TooLarge, match="Mend or delete them first"):
        await via.sql("UPDATE t SET x = 1")
    assert (await via.sql("DELETE FROM t"))["changes"] == ROWS + 1


async def read(via, query="SELECT x FROM t WHERE id = 7", memory=None):
    """Run a query as the DB-API does, and return its memory of the rows."""
    memory, shown = memory or RowMemory(), (await via.sql(query, report_shown=True))["shown"]
    memory.add(msgspec.json.decode(json.dumps(shown), type=ShownRows))
    return memory


async def is_stale(txn, memory, write):
    rows = (await txn.sql(write, report_overwritten_after=memory.oldest)).get("overwritten")
    return bool(rows) and memory.has_stale(
        msgspec.json.decode(json.dumps(rows), type=OverwrittenRows)
    )


async def loses_an_update(via, memory, *writes):
    txn = await via.begin()
    found = [await is_stale(txn, memory, write) for write in writes]
    await txn.rollback()
    return any(found)


SEVENTH, ALL = "UPDATE t SET x = 5 WHERE id = 7", "UPDATE t SET x = 5"
MORE = "INSERT INTO t (x) SELECT x FROM t"


@pytest.mark.long
@shared
async def test_a_large_write_reports_the_rows_that_it_overwrites(via):
    memory = await read(via)
    await via.sql("UPDATE t SET x = 1 WHERE id = 8")
    assert not await loses_an_update(via, memory, ALL, SEVENTH, "DELETE FROM t")
    await via.sql("UPDATE t SET x = 1 WHERE id = 7")
    for writes in ([ALL], ["DELETE FROM t"], [MORE, SEVENTH], [MORE, MORE, ALL]):
        assert await loses_an_update(via, memory, *writes), writes
    assert not await loses_an_update(via, memory, MORE, "UPDATE t SET x = 5 WHERE id = 8")
    assert not await loses_an_update(via, await read(via, memory=memory), ALL)


@pytest.mark.long
@shared
async def test_a_row_counts_as_changed_when_its_staged_table_is_adopted(via):
    large = await via.begin(sql("UPDATE t SET x = 1"))
    memory = await read(via)
    await large.commit()
    await via.sql("ALTER TABLE t ADD y")
    for write in (SEVENTH, ALL):
        assert await loses_an_update(via, memory, write)
    txn = await via.begin(sql("DELETE FROM t WHERE id = 1"))
    assert not await is_stale(txn, await read(txn, memory=memory), SEVENTH)
    await txn.rollback()
    await via.sql("ALTER TABLE t ADD z")
    assert not await loses_an_update(via, memory, SEVENTH)


@pytest.mark.long
@shared
async def test_rows_keep_their_names_in_another_placement(via):
    for rows, keys in [
        (3, "PRIMARY KEY (id, x)"),
        (ROWS, "PRIMARY KEY (id)"),
        (3, "UNIQUE (code)"),
    ]:
        await via.script(
            f"CREATE TABLE u (id INT, x, code, {keys})",
            f"INSERT INTO u SELECT * FROM t WHERE id <= {rows}",
        )
        for shard_key in ("x", "code"):
            memory = await read(via, "SELECT code FROM u WHERE id = 2")
            await via.sql("UPDATE u SET code = code || '!' WHERE id = 2")
            moving, write = (
                f"ALTER TABLE u SET (shard_key = '{shard_key}')",
                "DELETE FROM u WHERE id = 2",
            )
            assert await loses_an_update(via, memory, moving, write)
            await via.sql(moving)
            assert await loses_an_update(via, memory, write)
        await via.sql("DROP TABLE u")


@pytest.mark.long
@simulated(nodes=1, replicas=1, transaction_rows=MOST)
async def test_rows_that_are_too_many_to_name_are_not_passed_over(sim, monkeypatch):
    monkeypatch.setattr(row_tracker, "MOST_NAMED_ROWS", 3)
    await (via := sim["n1"]).script(TABLE, FILL)
    memory = await read(via)
    await via.sql("UPDATE t SET x = 1 WHERE id < 9")
    assert await loses_an_update(via, memory, ALL)
    assert not await loses_an_update(via, await read(via, memory=memory), ALL)


@pytest.mark.long
@shared
async def test_a_large_write_by_a_trigger_is_kept_if_that_then_fails(via):
    await via.script(
        "CREATE TABLE u (a)",
        "CREATE TRIGGER g BEFORE INSERT ON u BEGIN UPDATE t SET x = x + 1; "
        "SELECT iif(new.a, RAISE(FAIL, 'no'), RAISE(ABORT, 'no')); END",
    )
    for keeps in (0, 1):
        with pytest.raises(ConstraintViolation, match="no"):
            await via.sql("INSERT INTO u VALUES (?)", [keeps])
        assert await via.rows(TOTALS) == [[ROWS, ROWS * keeps]]


@pytest.mark.long
@shared
async def test_a_sequence_that_was_reset_stays_so_until_an_insert(via):
    await via.script(
        "CREATE TABLE u (id INTEGER PRIMARY KEY AUTOINCREMENT, x)",
        "INSERT INTO u (x) SELECT x FROM t",
        "DELETE FROM sqlite_sequence",
        "UPDATE u SET x = 1",
        "DELETE FROM u WHERE x",
    )
    assert await via.rows("SELECT * FROM sqlite_sequence") == []
    assert (await via.sql("INSERT INTO u (x) VALUES (0)"))["last_insert_id"] == 1


@pytest.mark.long
@shared
async def test_a_unique_index_that_fails_on_some_row_still_admits_no_duplicate(via):
    await via.script("UPDATE t SET x = id", "CREATE UNIQUE INDEX by_value ON t (json(x))")
    await restore(via, "INSERT INTO t VALUES (500, 'not json', 'c500')")
    with pytest.raises(TooLarge, match="Mend or delete them first"):
        await via.sql("UPDATE t SET x = iif(id = 100, 1, id) WHERE +id < 500")


@pytest.mark.long
@simulated(nodes=1, replicas=1, transaction_bytes=100_000)
async def test_a_few_wide_rows_spill_too_unless_the_disk_is_full(sim, monkeypatch):
    def full(_):
        raise OSError(0, "the disk is nearly full")

    await sim["n1"].script(TABLE, FILL, "UPDATE t SET x = zeroblob(200_000)")
    assert await sim["n1"].rows("SELECT sum(length(x)) FROM t") == [[ROWS * 200_000]]
    monkeypatch.setattr(metering, "check_free_disk", full)
    with pytest.raises(DiskFull, match="nearly full"):
        await sim["n1"].sql("UPDATE t SET x = zeroblob(200_001)")


@simulated(nodes=3, transaction_rows=MOST)
async def test_only_writers_wait_and_none_is_lost(sim, monkeypatch):
    await sim["n1"].script(TABLE, FILL, "CREATE TABLE u (a)")
    await sim["n3"].sql("SELECT * FROM u")
    early = await sim["n3"].begin(sql("INSERT INTO u VALUES (0)"))
    reached, go_on = pause_staging(monkeypatch)
    large = asyncio.ensure_future(sim["n1"].sql("UPDATE t SET x = 1"))
    await sim.until(lambda: reached)
    reader = await sim["n2"].begin(sql(TOTALS), sql("SELECT x FROM t WHERE id = 3"))
    assert [result["rows"] for result in reader.results] == [[[ROWS, 0]], [[0]]]
    await reader.commit(put("k", 1), sql("CREATE TABLE w (a)"))
    small = await still_waiting(sim["n2"].sql("UPDATE t SET x = x + 10 WHERE id = 3"))
    older = await still_waiting(early.sql("DELETE FROM t WHERE id = 4"))
    go_on.append(True)
    await asyncio.wait([large, small, older])
    assert (large.exception(), older.exception().code) == (None, "deadlock")
    assert await sim["n3"].rows(TOTALS) == [[ROWS, ROWS + 10]]


@pytest.mark.long
@simulated(nodes=3, transaction_rows=MOST)
async def test_a_write_that_must_start_again_fires_its_triggers_once(sim, monkeypatch):
    own = {"lease": "own"}
    await sim["n1"].atomic({"op": "grant", "lease": "own", "ttl": 1e6})
    for step in (
        *(TABLE, FILL, "CREATE TEMP TABLE log (a)"),
        "CREATE TEMP TRIGGER g AFTER UPDATE ON t WHEN new.id = 1 "
        "BEGIN INSERT INTO log VALUES (1); END",
    ):
        await sim["n1"].sql(step, settings=own)
    reached, go_on = pause_staging(monkeypatch)
    large = asyncio.ensure_future(sim["n1"].sql("UPDATE t SET x = x + 1", settings=own))
    await sim.until(lambda: reached)
    await sim["n2"].sql("CREATE TABLE other (a)")
    go_on.append(True)
    await large
    counts = f"SELECT *, (SELECT count(*) FROM log) FROM ({TOTALS})"
    assert (len(reached), await sim["n1"].rows(counts, settings=own)) == (2, [[ROWS, ROWS, 1]])


@pytest.mark.long
@simulated(nodes=3, transaction_rows=MOST)
async def test_indexes_are_built_after_the_rows_and_before_the_commit(sim, monkeypatch):
    monkeypatch.setattr(layout, "INDEX_AT_ONCE_ROWS", 10)
    monkeypatch.setattr(layout, "NEARLY_INDEXED_ROWS", 0)
    await sim["n1"].script(TABLE, "CREATE INDEX by_x ON t (x)", FILL)
    reached, go_on = pause_staging(monkeypatch)
    large = asyncio.ensure_future(sim["n1"].sql("UPDATE t SET x = -id"))
    await sim.until(lambda: reached)
    await asyncio.sleep(2)
    go_on.append(True)
    await large
    answer = await sim["n2"].sql("SELECT id FROM t WHERE x = -7")
    assert (answer["rows"], answer["stats"]["strategies"]) == ([[7]], ["index"])


@pytest.mark.long
@simulated(nodes=3, transaction_rows=MOST)
async def test_it_outwaits_a_reader_that_holds_its_locks_for_long(sim):
    await sim["n1"].script(TABLE, FILL)
    reader = await sim["n2"].begin(sql(TOTALS))
    large = await still_waiting((await sim["n1"].begin()).sql("UPDATE t SET x = 1"), 15)
    await reader.commit()
    assert (await large)["changes"] == ROWS


@pytest.mark.long
@pytest.mark.parametrize("ending", ["coordinator dies", "replica dies", "rollback", "cancel"])
@simulated(nodes=3, transaction_rows=MOST, history_seconds=1, idle_transaction_seconds=100)
async def test_all_of_it_stays_or_none_and_nothing_is_left(sim, monkeypatch, ending):
    await sim["n1"].script(TABLE, FILL)
    reached, go_on = pause_staging(monkeypatch)
    txn = await sim["n2"].begin()
    large = asyncio.ensure_future(txn.sql("UPDATE t SET x = 1", id="large"))
    await sim.until(lambda: reached)
    if ending.endswith("dies"):
        sim.crash(name := "n2" if ending == "coordinator dies" else "n1")
        await sim.restart(name)
    elif ending == "cancel":
        await sim["n2"].request("POST", "/v1/sql/large/cancel")
    await asyncio.sleep(SWEEP_SECONDS + 1)
    go_on.append(True)
    await asyncio.wait([large])
    if ending == "replica dies":
        await txn.commit()
    elif ending == "rollback":
        await txn.rollback()
    elif ending == "cancel":
        assert isinstance(large.exception(), Cancelled)
    else:
        assert large.exception()
    await asyncio.sleep(SWEEP_SECONDS + 5)
    assert await sim["n3"].rows(TOTALS) == [[ROWS, ROWS * (ending == "replica dies")]]
    assert stored_tables(sim) == [2, 2, 2]


@pytest.mark.long
@simulated(nodes=3, transaction_rows=MOST, idle_transaction_seconds=100)
async def test_tables_that_were_swept_are_not_adopted(sim, monkeypatch):
    await sim["n1"].sql(TABLE)
    protect = Transaction.protect

    async def forgetful(txn, span, *arguments):
        if span.table != SCHEMA.id:
            await protect(txn, span, *arguments)

    monkeypatch.setattr(Transaction, "protect", forgetful)
    reached, go_on = pause_staging(monkeypatch)
    large = asyncio.ensure_future((await sim["n1"].begin()).sql(FILL))
    await sim.until(lambda: reached)
    await asyncio.sleep(SWEEP_SECONDS + 1)
    go_on.append(True)
    with pytest.raises(Conflict):
        await large
    assert await sim["n3"].rows(TOTALS) == [[0, None]]
