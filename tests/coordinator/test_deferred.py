"""Deferred transactions, which read a snapshot and lock what they read at their first write."""

import asyncio

import pytest

from quorlite.protocol.errors import (
    BadRequest,
    Cancelled,
    Conflict,
    LockNotAvailable,
    SqlError,
    TransactionExpired,
)
from quorlite.protocol.messages import Apply
from support import MISSING, add, check, get, put, scan, simulated, sql, still_waiting

ACCOUNTS = (
    "CREATE TABLE account (id INTEGER PRIMARY KEY, name TEXT UNIQUE, balance INT)",
    "INSERT INTO account VALUES (1, 'ann', 100), (2, 'bob', 100)",
)


def deferred(via, *ops):
    return via.begin(*ops, deferred=True)


async def commits_after(sim, read, change):
    """Say whether a transaction that has read this may still write once that has committed."""
    txn = await deferred(sim["n1"], *(read if isinstance(read, list) else [read]))
    await sim["n2"].atomic(*(change if isinstance(change, list) else [change]))
    before = await sim["n3"].get("~written")
    try:
        await txn.commit(add("~written", 1))
    except Conflict as conflict:
        assert conflict.retryable
        assert await sim["n3"].get("~written") == before
        return False
    return True


def remove(key):
    return {"op": "delete", "key": key}


@simulated(nodes=5)
async def test_one_that_only_reads_sees_a_snapshot_and_commits_with_no_round(sim):
    await sim["n1"].atomic(put("a", 1), put("b", 1))
    txn, unused = await deferred(sim["n2"]), await deferred(sim["n2"])
    version = await sim["n1"].put("a", 2)
    assert await txn.get("a") == 2
    await sim["n3"].atomic(put("a", 3), put("b", 3))
    assert await txn.rows("SELECT value FROM kv") == [["2"], ["1"]]
    sim.partition("n2")
    began = asyncio.get_running_loop().time()
    assert (await txn.commit())["version"] == version
    await unused.commit()
    assert asyncio.get_running_loop().time() - began < 0.01


@simulated()
async def test_it_conflicts_only_with_changes_to_the_keys_and_ranges_that_it_read(sim):
    await sim["n1"].atomic(*(put(f"p/{n}", n) for n in (2, 4, 6, 8)))
    for read, change, commits in [
        (get("p/2"), put("p/4", 0), True),
        (get("p/2"), put("p/2", 2), False),
        (get("new"), put("new", 1), False),
        (get("new"), remove("new"), False),
        (get("new"), put("other", 1), True),
        (check("new", 0), put("new", 1), False),
        (scan("p/"), put("q", 1), True),
        (scan("p/"), put("p/9", 1), False),
        (scan("p/"), remove("p/9"), False),
        (scan("none/"), put("none/1", 1), False),
        (scan("p/", limit=2), put("p/6", 1), True),
        (scan("p/", limit=2), put("p/4", 1), False),
        (scan("p/", limit=2, reverse=True), put("p/4", 1), True),
        (scan("p/", limit=2, reverse=True), put("p/6", 1), False),
        (scan("p/", limit=9), put("p/9", 1), False),
        ([scan("a"), scan("z")], put("m", 1), True),
        ([scan("a"), scan("z")], put("zz", 1), False),
        (sql("SELECT value FROM kv WHERE key = 'm'"), put("m", 2), False),
    ]:
        assert await commits_after(sim, read, change) == commits, (read, change)


@simulated()
async def test_it_conflicts_only_with_changes_to_the_rows_and_definitions_that_it_read(sim):
    await sim["n3"].script(
        *ACCOUNTS,
        "CREATE VIEW rich AS SELECT * FROM account WHERE balance > 0",
        "CREATE MATERIALIZED VIEW totals AS SELECT name, sum(balance) s FROM account GROUP BY name",
        "CREATE TABLE line (u INT, k INT, PRIMARY KEY (u, k)) WITH (shard_key = 'u')",
    )
    first = "SELECT balance FROM account WHERE id = 1"
    pay = "UPDATE account SET balance = balance + 1 WHERE id = {}".format
    for read, change, commits in [
        # The reader's node has yet to hear of the table, so it reads the schema too.
        (first, "CREATE TABLE unrelated (a)", True),
        (first, pay(2), True),
        (first, pay(1), False),
        (first, "ALTER TABLE account ADD COLUMN note", False),
        (first, "DROP TABLE unrelated", True),
        ("SELECT * FROM account WHERE id = 3", "INSERT INTO account (id) VALUES (3)", False),
        ("SELECT 1 FROM account WHERE name = 'cy'", pay(3), True),
        (
            "SELECT 1 FROM account WHERE name = 'cy'",
            "UPDATE account SET name = 'cy' WHERE id = 3",
            False,
        ),
        ("SELECT sum(balance) FROM account", "DELETE FROM account WHERE id = 3", False),
        ("SELECT sum(balance) FROM account", "INSERT INTO line VALUES (9, 9)", True),
        ("SELECT * FROM line WHERE u = 1", "INSERT INTO line VALUES (2, 1)", True),
        ("SELECT * FROM line WHERE u = 1", "INSERT INTO line VALUES (1, 1)", False),
        ("SELECT s FROM totals WHERE name = 'ann'", pay(2), True),
        ("SELECT s FROM totals WHERE name = 'ann'", pay(1), False),
        ("SELECT max(s) FROM totals", pay(1), False),
        ("SELECT * FROM rich", "DROP VIEW rich", False),
        ("SELECT name FROM sqlite_master", "CREATE TABLE later (a)", False),
        ("PRAGMA table_info(later)", "DROP TABLE later", False),
        ("SELECT * FROM line", "DROP TABLE line", False),
    ]:
        assert await commits_after(sim, sql(read), sql(change)) == commits, (read, change)


@simulated()
async def test_a_table_that_was_missing_counts_as_read(sim):
    for name in ("first", "second"):
        txn = await deferred(sim["n1"])
        with pytest.raises(SqlError, match="no such table"):
            await txn.sql(f"SELECT * FROM {name}")
        await sim["n2"].sql(f"CREATE TABLE {name} (a)")
        with pytest.raises(Conflict, match="definition"):
            await txn.run(put("k", 1))


@simulated()
async def test_after_its_first_write_it_uses_the_current_schema(sim):
    await sim["n3"].script(*ACCOUNTS, "CREATE TABLE other (id INTEGER PRIMARY KEY)")
    txn = await deferred(sim["n1"], get("k"))
    await sim["n1"].sql("ALTER TABLE other ADD COLUMN v DEFAULT 7")
    assert await txn.rows("SELECT balance FROM account WHERE id = 1") == [[100]]
    assert await txn.rows("INSERT INTO other (id) VALUES (1) RETURNING *") == [[1, 7]]
    altered = await still_waiting(sim["n2"].sql("DROP TABLE account"))
    await txn.commit()
    await altered


@simulated(nodes=5)
async def test_it_holds_what_it_read_from_its_first_write_or_locking_read(sim):
    await sim["n1"].script(*ACCOUNTS)
    for upgrade in (
        put("w", 1),
        get("w", for_update=True),
        sql("SELECT * FROM kv WHERE key = 'w' FOR UPDATE"),
    ):
        txn = await deferred(sim["n2"], get("absent"), scan("p/"), sql("SELECT * FROM account"))
        await txn.run(upgrade)
        writers = [
            await still_waiting(sim["n3"].atomic(op))
            for op in (put("absent", 1), put("p/1", 1), sql("UPDATE account SET balance = 1"))
        ]
        await sim["n3"].put("free", 1)
        version = (await txn.commit())["version"]
        assert all(done["version"] > version for done in await asyncio.gather(*writers))


@simulated()
async def test_a_first_request_that_writes_cannot_conflict(sim):
    txn = await deferred(sim["n1"])
    await sim["n2"].put("n", 5)
    assert (await txn.commit(get("n"), add("n", 1)))["results"][1] == {"value": 6}


@simulated(nodes=5)
async def test_of_two_that_read_a_key_and_write_it_the_second_conflicts(sim):
    first, second = await deferred(sim["n1"], get("n")), await deferred(sim["n4"], get("n"))
    ends = await asyncio.gather(
        first.commit(put("n", 0), key="a"),
        second.commit(put("n", 1), key="b"),
        return_exceptions=True,
    )
    winner = await sim["n5"].get("n")
    assert isinstance(ends[winner], dict)
    assert isinstance(ends[1 - winner], Conflict)
    # The winner's repeat gets its answer, and does not conflict with its own write.
    repeated = (first, second)[winner].commit(put("n", winner), key="ab"[winner])
    assert await repeated == ends[winner]


@pytest.mark.parametrize("read", [get("p/1"), scan("p/")])
@simulated()
async def test_a_commit_that_no_replica_has_applied_yet_is_noticed(sim, read):
    txn = await deferred(sim["n1"], read)
    applies = sim.hold(Apply)
    await sim["n2"].put("p/1", 1)
    write = await still_waiting(txn.commit(put("w", 1)))
    sim.network.release(applies)
    with pytest.raises(Conflict, match="p/1"):
        await write


@pytest.mark.parametrize("read", [get("p/1"), scan("p/")])
@simulated()
async def test_a_change_that_its_own_replica_missed_is_noticed(sim, read):
    txn = await deferred(sim["n1"], read)
    sim.partition("n1")
    await asyncio.sleep(1)
    await sim["n2"].put("p/1", 1)
    sim.crash("n2")
    sim.heal()
    with pytest.raises(Conflict, match="p/1"):
        await txn.commit(put("w", 1))


@pytest.mark.parametrize("read", [get("p/1"), scan("p/")])
@simulated()
async def test_locks_that_are_lost_after_the_check_fail_the_commit(sim, read):
    txn = await deferred(sim["n1"], read)
    await txn.run(put("w", 1))
    sim.partition("n1")
    await asyncio.sleep(1)
    await sim["n2"].put("p/1", 1)
    sim.heal()
    with pytest.raises(Conflict):
        await txn.commit()
    assert await sim["n2"].get("w") is MISSING


@simulated(history_seconds=1)
async def test_a_snapshot_that_outlives_its_history_never_passes_a_change(sim):
    await sim["n1"].atomic(put("gone", 1), put("kept", 1), put("p/1", 1))
    gone, kept, scanned, reading = [
        await deferred(sim["n1"], op) for op in (get("gone"), get("kept"), scan("p/"), get("kept"))
    ]
    await sim["n2"].atomic(remove("gone"), remove("p/1"))
    await asyncio.sleep(5)
    assert all(sim.stored(name, "gone") is None for name in sim.processes)
    with pytest.raises(Conflict, match="gone"):
        await gone.commit(put("w", 1))
    with pytest.raises(Conflict, match="history_seconds"):
        await scanned.commit(put("w", 1))
    with pytest.raises(Conflict, match="history_seconds"):
        await reading.get("gone")
    await kept.commit(put("w", 2))


@simulated()
async def test_a_key_that_expires_has_changed(sim):
    await sim["n1"].put("lease", 1, "?ttl=1")
    txn = await deferred(sim["n2"], get("lease"))
    await asyncio.sleep(2)
    assert await txn.get("lease") == 1
    with pytest.raises(Conflict, match="lease"):
        await txn.run(put("w", 1))


@simulated(transaction_rows=20, transaction_scans=8, transaction_bytes=40_000)
async def test_reads_past_the_budget_count_as_the_whole_table(sim):
    await sim["n1"].script(*ACCOUNTS)
    await sim["n1"].put("large", "x" * 15_000)
    row = sql("SELECT * FROM account WHERE id = 1")
    many_keys, many_ranges = [get(f"k{n}") for n in range(15)], [scan(f"r{n}") for n in range(30)]
    for reads in (many_keys, many_ranges, [get("large")]):
        assert not await commits_after(sim, reads, put("unread", 1))
        assert await commits_after(sim, [*reads, row], sql("DELETE FROM account WHERE id = 2"))
    names = [sql(f"SELECT * FROM account WHERE name = '{n}'") for n in range(30)]
    assert await commits_after(sim, names, put("unread", 1))
    assert not await commits_after(sim, names, sql("INSERT INTO account VALUES (5, '29', 0)"))


@simulated()
async def test_ending_it_while_it_takes_its_locks_frees_them(sim):
    holder = await sim["n2"].begin(put("b", 1))
    for by_operator in (False, True):
        txn = await deferred(sim["n1"], get("a"), get("b"))
        listed = (await sim["n1"].request("GET", "/v1/activity"))["transactions"]
        [mine] = [each for each in listed if each["node"] == "n1"]
        assert not mine["read_only"]
        write = await still_waiting(txn.run(put("a", 1)))
        await (
            sim["n3"].post("/v1/activity/cancel", id=mine["id"]) if by_operator else txn.rollback()
        )
        with pytest.raises(Cancelled if by_operator else TransactionExpired):
            await write
        await asyncio.wait_for(sim["n3"].put("a", 2), 1)
    await holder.commit()


@simulated()
async def test_read_only_outranks_deferred(sim):
    txn = await sim["n1"].begin(deferred=True, read_only=True)
    with pytest.raises(BadRequest, match="read-only"):
        await txn.run(put("k", 1))
    with pytest.raises(BadRequest, match="read_only"):
        await sim["n1"].begin(deferred=True, as_of=0)


async def blog(sim):
    await sim["n3"].script(
        "CREATE TABLE post (id INTEGER PRIMARY KEY, user_id INT, created INT, body TEXT)",
        "CREATE INDEX by_user ON post (user_id, created)",
        "CREATE INDEX by_time ON post (created DESC)",
        "CREATE INDEX by_body ON post (lower(body)) WHERE created > 0",
        "CREATE INDEX by_email ON kv (value ->> '$.email')",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 40) "
        "INSERT INTO post SELECT i, i % 10, i, 'B' || i FROM n",
    )
    await asyncio.sleep(1)


def edit(columns, row):
    return sql(f"UPDATE post SET {columns} WHERE id = {row}")


USER_5 = sql("SELECT * FROM post WHERE user_id = 5")


@pytest.mark.long
@simulated(nodes=5)
async def test_a_range_of_an_index_conflicts_only_if_a_row_enters_changes_or_leaves(sim):
    await blog(sim)
    newest = sql("SELECT id FROM post ORDER BY created DESC LIMIT 2")
    by_body = sql("SELECT id FROM post WHERE lower(body) = 'hi' AND created > 0")
    by_email = sql("SELECT key FROM kv WHERE value ->> '$.email' = 'a@b'")
    by_id = sql("SELECT count(*) FROM post WHERE id BETWEEN 1 AND 5")
    for read, change, commits in [
        (USER_5, sql("INSERT INTO post VALUES (50, 6, 0, '')"), True),
        (USER_5, edit("body = 'x'", 6), True),
        (USER_5, edit("user_id = 4", 16), True),
        (USER_5, sql("DELETE FROM post WHERE id = 26"), True),
        (USER_5, sql("INSERT INTO post VALUES (51, 5, 0, '')"), False),
        (USER_5, edit("user_id = 5", 6), False),
        (USER_5, edit("body = 'x'", 5), False),
        (USER_5, edit("user_id = 6", 15), False),
        (USER_5, sql("DELETE FROM post WHERE id = 25"), False),
        (newest, edit("created = 30", 1), True),
        (newest, edit("created = 99", 1), False),
        (by_body, edit("body = 'HI'", 50), True),
        (by_body, edit("created = 1", 50), False),
        (by_email, put("u1", {"email": "c@d"}), True),
        (by_email, put("u2", {"email": "a@b"}), False),
        (by_email, put("u2", {"email": "e@f"}), False),
        (by_id, edit("body = 'x'", 9), True),
        (by_id, sql("DELETE FROM post WHERE id = 3"), False),
        # Without its index, the range is checked as part of the whole table.
        (by_email, [sql("DROP INDEX by_email"), put("u3", {"email": "a@b"})], False),
    ]:
        assert await commits_after(sim, read, change) == commits, (read, change)


@simulated(nodes=5)
async def test_it_holds_a_range_of_an_index_from_its_first_write(sim):
    await blog(sim)
    txn = await deferred(sim["n1"], USER_5)
    await txn.run(put("w", 1))
    await sim["n2"].atomic(edit("body = 'x'", 6))
    writers = [
        await still_waiting(sim["n2"].atomic(change))
        for change in (edit("user_id = 5", 7), edit("user_id = 8", 5))
    ]
    version = (await txn.commit())["version"]
    assert all(done["version"] > version for done in await asyncio.gather(*writers))


@simulated()
async def test_a_row_that_entered_a_range_behind_its_own_replicas_back_is_noticed(sim):
    await blog(sim)
    txn = await deferred(sim["n1"], USER_5)
    sim.partition("n1")
    await asyncio.sleep(1)
    await sim["n2"].atomic(edit("user_id = 5", 7))
    sim.crash("n2")
    sim.heal()
    with pytest.raises(Conflict, match="since this one read it"):
        await txn.commit(put("w", 1))


@simulated(history_seconds=1)
async def test_a_range_of_an_index_is_checked_without_history(sim):
    await blog(sim)
    intact = await deferred(sim["n1"], sql("SELECT * FROM post WHERE user_id = 6"))
    emptied = await deferred(sim["n1"], USER_5)
    await sim["n2"].sql("DELETE FROM post WHERE user_id = 5")
    await asyncio.sleep(5)
    await intact.commit(put("w", 1))
    with pytest.raises(Conflict, match="a row"):
        await emptied.commit(put("w", 2))


@simulated()
async def test_nowait_does_not_wait_for_what_was_read_before(sim):
    await blog(sim)
    claim = "SELECT body FROM post WHERE id = 5 FOR UPDATE NOWAIT"
    retrying, giving_up = await deferred(sim["n1"], USER_5), await deferred(sim["n1"], USER_5)
    holder = await sim["n2"].begin(edit("body = 'x'", 15))
    for txn in (retrying, giving_up):
        with pytest.raises(LockNotAvailable):
            await asyncio.wait_for(txn.sql(claim), 0.1)
    await sim["n3"].put("later", 1)
    assert (await giving_up.commit())["version"] == giving_up.results[0]["version"]
    await holder.rollback()
    assert await retrying.rows(claim) == [["B5"]]
    await retrying.commit(edit("body = 'mine'", 5))


@simulated()
async def test_one_that_locks_a_range_and_writes_nothing_has_a_version_with_its_reads(sim):
    await blog(sim)
    left = (await sim["n2"].atomic(edit("user_id = 6", 5)))["version"]
    txn = await sim["n1"].begin(USER_5)
    assert (await txn.commit())["version"] >= left
