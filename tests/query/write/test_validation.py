"""New unique indexes and constraints, on tables that are written meanwhile."""

import asyncio

import pytest

from quorlite.chaos.sim import workers
from quorlite.protocol.catalog import MARKERS
from quorlite.protocol.errors import Cancelled, ConstraintViolation, OutcomeUnknown, SqlError
from quorlite.query.scratch.spilling import SpillDatabase
from quorlite.query.write import new_entries, validation
from quorlite.query.write.new_entries import NewEntries
from quorlite.query.write.validation import Validation
from support import simulated, sql, still_waiting

ROWS = 40
# Before this step, the entries of the lower half of the values have been staged.
HALF_STAGED = 9
UNIQUE = "CREATE UNIQUE INDEX by_n ON t (n)"
CHECK = "ALTER TABLE t ADD CONSTRAINT positive CHECK (n > 0)"


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(validation, "PAGE_ROWS", 10)
    monkeypatch.setattr(new_entries, "STAGED_AT_ONCE", 5)


@pytest.fixture
def meanwhile(monkeypatch):
    """Has a coroutine function run to its end before one step of the next build.

    The steps are the table's four pages, and then the batches of entries that are staged.
    """
    scenes = {}

    def paused(step):
        async def after_scene(*arguments):
            scenes["step"] = number = scenes.get("step", 0) + 1
            if scene := scenes.pop(number, None):
                reached, done = scene
                reached.append(True)
                while not done:
                    await asyncio.sleep(0.001)
            return await step(*arguments)

        return after_scene

    async def before_step(sim, number, statement, work):
        reached, done = scenes[number] = [], []
        running = asyncio.ensure_future(statement)
        await sim.until(lambda: reached)
        await work()
        done.append(True)
        return await running

    monkeypatch.setattr(validation, "table_page", paused(validation.table_page))
    monkeypatch.setattr(NewEntries, "_following", paused(NewEntries._following))
    return before_step


async def fill(sim):
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n)")
    for start in range(1, ROWS + 1, 10):
        values = ", ".join(f"({n}, {n})" for n in range(start, start + 10))
        await sim["n1"].sql(f"INSERT INTO t VALUES {values}")


def writing(sim, *statements):
    return lambda: sim["n2"].script(*statements)


async def is_sound(sim):
    return await sim["n3"].rows("PRAGMA integrity_check") == [["ok"]]


def stored_tables(sim, name):
    sim.node(name).replica.store.flush()
    live = f"SELECT count(DISTINCT key) FROM rows_{MARKERS.id} WHERE live"
    return sim.node(name).database.execute(live).get


@pytest.mark.parametrize(
    ("step", "phase"),
    [(3, "checking"), pytest.param(HALF_STAGED, "writing", marks=pytest.mark.long)],
)
@simulated(shards=4, transaction_rows=20)
async def test_writers_and_other_changes_of_schema_go_on_during_a_build(
    sim, meanwhile, step, phase
):
    await fill(sim)

    async def work():
        [listed] = (await sim["n2"].request("GET", "/v1/activity"))["transactions"]
        assert listed["progress"] == {"phase": phase, "rows": 20, "total": ROWS}
        await sim["n2"].script(
            "UPDATE t SET n = 3 - n WHERE id IN (1, 2)",
            "UPDATE t SET n = n + 1 WHERE id BETWEEN 3 AND 12",
            "UPDATE t SET n = 3 WHERE id = 12",
            "DELETE FROM t WHERE id IN (15, 35)",
            "INSERT INTO t VALUES (0, 35), (99, 15)",
            "UPDATE t SET id = -id WHERE id = 38",
            "CREATE TABLE other (a)",
            "ANALYZE t",
        )

    await meanwhile(sim, step, sim["n1"].sql(UNIQUE), work)
    assert await is_sound(sim)
    assert await sim["n2"].rows("SELECT id FROM t WHERE n IN (1, 15, 35, 38) ORDER BY n") == [
        [2],
        [99],
        [0],
        [-38],
    ]
    with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: t\.n"):
        await sim["n3"].sql("INSERT INTO t VALUES (100, 35)")


@pytest.mark.parametrize(
    ("change", "write", "message"),
    [
        (UNIQUE, "UPDATE t SET n = 2 WHERE id = 1", r"UNIQUE constraint failed: t\.n"),
        pytest.param(UNIQUE, "UPDATE t SET n = 39 WHERE id = 1", "t.n", marks=pytest.mark.long),
        pytest.param(UNIQUE, "INSERT INTO t VALUES (50, 1.0)", "t.n", marks=pytest.mark.long),
        pytest.param(
            "CREATE UNIQUE INDEX by_n ON t (abs(n)) WHERE id < 50",
            "UPDATE t SET n = -2 WHERE id = 1",
            "UNIQUE constraint failed: index 'by_n'",
            marks=pytest.mark.long,
        ),
        (CHECK, "UPDATE t SET n = 0 WHERE id = 1", "constraint failed"),
        pytest.param(
            "ALTER TABLE t ALTER n SET NOT NULL",
            "INSERT INTO t VALUES (0, NULL)",
            "constraint failed",
            marks=pytest.mark.long,
        ),
    ],
)
@simulated(shards=4)
async def test_a_row_that_is_written_meanwhile_is_caught(sim, meanwhile, change, write, message):
    await fill(sim)
    schema = await sim["n1"].rows("SELECT * FROM sqlite_master")
    with pytest.raises(ConstraintViolation, match=message):
        await meanwhile(sim, 4, sim["n1"].sql(change), writing(sim, write))
    assert await sim["n2"].rows("SELECT * FROM sqlite_master") == schema


@pytest.mark.long
@pytest.mark.parametrize("value", [1, 20, 21, ROWS])
@simulated(shards=4)
async def test_a_duplicate_is_caught_on_either_side_of_what_is_staged(sim, meanwhile, value):
    await fill(sim)
    write = writing(sim, f"INSERT INTO t VALUES (50, {value})")
    with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: t\.n"):
        await meanwhile(sim, HALF_STAGED, sim["n1"].sql(UNIQUE), write)


@pytest.mark.long
@pytest.mark.parametrize("change", [UNIQUE, CHECK])
@simulated(shards=4)
async def test_a_fault_that_has_been_mended_is_no_error(sim, meanwhile, change):
    await fill(sim)
    await sim["n1"].sql("UPDATE t SET n = 0 WHERE id IN (25, 26)")
    await meanwhile(sim, 3, sim["n1"].sql(change), writing(sim, "DELETE FROM t WHERE n = 0"))
    assert await is_sound(sim)


@pytest.mark.long
@simulated(shards=4)
async def test_a_transaction_builds_online_on_the_rows_as_it_has_left_them(sim, meanwhile):
    await fill(sim)
    await sim["n1"].sql("UPDATE t SET n = 1 WHERE id IN (5, 25)")
    txn = await sim["n1"].begin(sql("DELETE FROM t WHERE id = 5"))
    with pytest.raises(ConstraintViolation):
        await txn.sql(UNIQUE)
    await txn.run(sql("UPDATE t SET n = 5 WHERE id = 25"), sql("INSERT INTO t VALUES (0, 25)"))
    await meanwhile(sim, 6, txn.sql(UNIQUE), writing(sim, "UPDATE t SET n = 77 WHERE id = 7"))
    with pytest.raises(ConstraintViolation):
        await txn.sql("INSERT INTO t VALUES (50, 77)")
    await txn.commit(sql("INSERT INTO t VALUES (50, 7)"))
    assert await is_sound(sim)


@pytest.mark.long
@simulated(shards=4)
async def test_a_table_that_changes_its_form_meanwhile_is_done_again(sim, meanwhile):
    await fill(sim)
    swap = ("ALTER TABLE t RENAME n TO old", "ALTER TABLE t ADD n DEFAULT 1")
    with pytest.raises(ConstraintViolation):
        await meanwhile(sim, 3, sim["n1"].sql(UNIQUE), writing(sim, *swap))


@pytest.mark.long
@pytest.mark.parametrize("end", ["cancel", "duplicate", "drop", "n1", "n2"])
@simulated(shards=4)
async def test_a_build_leaves_all_or_nothing(sim, meanwhile, end):
    await fill(sim)

    async def work():
        if end == "cancel":
            await sim["n1"].post("/v1/sql/cancel", id="build")
        elif end in sim.names:
            sim.crash(end)
        else:
            await sim["n2"].sql("DROP TABLE t" if end == "drop" else "INSERT INTO t VALUES (0, 1)")

    build = meanwhile(sim, HALF_STAGED, sim["n1"].sql(UNIQUE, id="build"), work)
    if end == "n2":
        await build
    else:
        errors = {"cancel": Cancelled, "duplicate": ConstraintViolation, "drop": SqlError}
        with pytest.raises(errors.get(end, OutcomeUnknown)):
            await build
    if end in sim.names:
        await sim.restart(end)
    tables = {"drop": 0, "n2": 2}.get(end, 1)
    await sim.until(lambda: all(stored_tables(sim, name) == tables for name in sim.names))
    await sim.settled()
    assert await is_sound(sim)


@pytest.mark.long
@simulated(shards=4, transaction_rows=20)
async def test_a_migration_indexes_the_large_copy_that_it_has_made(sim):
    await fill(sim)
    await sim["n1"].atomic(
        sql("CREATE TABLE new (id INTEGER PRIMARY KEY, n)"),
        sql("INSERT INTO new SELECT * FROM t"),
        sql("DROP TABLE t"),
        sql("ALTER TABLE new RENAME TO t"),
        sql("ALTER TABLE t ADD m DEFAULT 1 CHECK (m <= n)"),
        sql("UPDATE t SET n = 99 WHERE id = 9"),
        sql("CREATE UNIQUE INDEX by_n ON t (n, m)"),
        sql("INSERT INTO t VALUES (50, 9, 1)"),
    )
    assert await is_sound(sim)
    with pytest.raises(ConstraintViolation):
        await sim["n2"].sql("INSERT INTO t VALUES (51, 99, 1)")


@pytest.mark.long
@simulated(shards=4, statement_seconds=1)
async def test_a_build_outlasts_the_time_limit_and_stalls(sim, monkeypatch):
    await fill(sim)
    monkeypatch.setattr(workers, "JOB_SECONDS", (0.2, 0.2))
    monkeypatch.setattr(validation, "PAGE_ROWS", 2)
    txn = await sim["n1"].begin()
    build = await still_waiting(txn.sql(UNIQUE), 2)
    for name in ("n2", "n3"):
        sim.freeze(name)
        await asyncio.sleep(0.7)
        sim.thaw(name)
        await asyncio.sleep(0.5)
    await build
    await txn.commit()
    assert await sim["n3"].rows("SELECT name FROM pragma_index_list('t')") == [["by_n"]]


@pytest.mark.long
@simulated(shards=4)
async def test_a_late_burst_of_writes_does_not_put_all_staging_under_the_lock(sim, monkeypatch):
    monkeypatch.setattr(validation, "PAGE_ROWS", 5)
    await fill(sim)
    catch_up, finish, stage_some = Validation._catch_up, Validation.finish, NewEntries.stage_some
    # Writers seem to gain four times, just before the last of eight pages, and then stop.
    burst, locked, staged_under_lock = [0, 0, 0, 10, 20, 30, 40], [], []

    async def with_burst(self):
        return await catch_up(self) + (burst.pop(0) if burst else 0)

    async def noted_finish(self, now):
        locked.append(True)
        return await finish(self, now)

    async def counted(self):
        count = await stage_some(self)
        staged_under_lock.append(count * bool(locked))
        return count

    monkeypatch.setattr(Validation, "_catch_up", with_burst)
    monkeypatch.setattr(Validation, "finish", noted_finish)
    monkeypatch.setattr(NewEntries, "stage_some", counted)
    await sim["n1"].sql(UNIQUE)
    assert not burst
    assert sum(staged_under_lock) == 0


@pytest.mark.long
@simulated(shards=4)
async def test_a_build_that_starts_again_first_gives_its_file_back(sim, meanwhile, monkeypatch):
    await fill(sim)
    events = []
    for name, original in (("open", SpillDatabase.open), ("close", SpillDatabase.close)):

        def noted(*arguments, name=name, original=original):
            events.append(name)
            original(*arguments)

        monkeypatch.setattr(SpillDatabase, name, noted)
    await meanwhile(sim, 3, sim["n1"].sql(UNIQUE), writing(sim, "ALTER TABLE t ADD m"))
    assert events == ["open", "close"] * 2


@pytest.mark.long
@pytest.mark.parametrize("value", [1, 5, 6, ROWS])
@simulated(shards=4)
async def test_a_duplicate_is_caught_within_a_batch_and_between_two(sim, value):
    await fill(sim)
    await sim["n1"].sql(f"INSERT INTO t VALUES (50, {value})")
    with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: t\.n"):
        await sim["n1"].sql(UNIQUE)


@pytest.mark.long
@simulated(shards=4, history_seconds=1)
async def test_a_sort_that_outlasts_history_is_not_done_again(sim, meanwhile, monkeypatch):
    await fill(sim)
    starts, start = [], Validation._start
    monkeypatch.setattr(Validation, "_start", lambda self: (starts.append(self), start(self)))

    async def work():
        for value in range(100, 105):
            await sim["n2"].sql(f"UPDATE t SET n = {value} WHERE id = 1")
            await asyncio.sleep(1)

    await meanwhile(sim, 5, sim["n1"].sql(UNIQUE), work)
    assert len(starts) == 1
    assert await is_sound(sim)
