"""A transaction blocks only the writers of the rows and ranges that it has read."""

import asyncio

import pytest

from quorlite.protocol.errors import Conflict, Deadlock, LockNotAvailable, Unsupported
from quorlite.protocol.messages import Apply, Repair
from support import put, simulated, sql, still_waiting

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


async def blog(sim):
    await sim["n1"].script(
        "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT)",
        "CREATE TABLE posts (id INTEGER PRIMARY KEY, user_id INT, created INT, body TEXT)",
        "CREATE INDEX by_user ON posts (user_id, created)",
        "CREATE INDEX by_time ON posts (created DESC)",
        "CREATE INDEX by_body ON posts (lower(body)) WHERE created > 0",
        "CREATE VIEW titled AS SELECT id, body AS title FROM posts",
        "CREATE TABLE pairs (u INT, k INT, PRIMARY KEY (u, k))",
        "CREATE INDEX by_email ON kv (value ->> '$.email')",
        f"{NUMBERS.format(10)} INSERT INTO users SELECT i, 'u' || i FROM n",
        f"{NUMBERS.format(100)} INSERT INTO posts SELECT i, i % 10 + 1, i * 10, 'B' || i FROM n",
        "INSERT INTO pairs VALUES (1, 1), (2, 1)",
    )
    await asyncio.sleep(1)


def post(user, created=5000, body="new"):
    return sql("INSERT INTO posts (user_id, created, body) VALUES (?, ?, ?)", [user, created, body])


def change(columns, row):
    return sql(f"UPDATE posts SET {columns} WHERE id = {row}")


OTHER_USERS = [post(6), change("body = 'x'", 5), change("user_id = 7", 5)]
# Post 4 is one of user 5's.
USER_5 = [post(5), change("user_id = 5", 7), change("body = 'x'", 4), change("user_id = 9", 14)]
CASES = {
    "SELECT * FROM posts WHERE user_id = 5": (OTHER_USERS, USER_5),
    "UPDATE posts SET body = 'mine' WHERE user_id = 5": (OTHER_USERS, USER_5),
    "DELETE FROM posts WHERE user_id = 5": (OTHER_USERS, USER_5),
    "SELECT * FROM posts WHERE id BETWEEN -5 AND 5": (
        [change("body = 'x'", 6), post(1)],
        [change("body = 'x'", 5), sql("INSERT INTO posts (id) VALUES (0)")],
    ),
    "SELECT * FROM posts WHERE id = 1 OR id = 500": (
        [change("body = 'x'", 2)],
        [change("body = 'x'", 1), sql("INSERT INTO posts (id) VALUES (500)")],
    ),
    "SELECT * FROM titled WHERE id = 3": ([change("body = 'x'", 4)], [change("body = 'x'", 3)]),
    "SELECT name FROM posts JOIN users ON users.id = user_id WHERE posts.id = 3": (
        [sql("UPDATE users SET name = 'x' WHERE id = 5")],
        [sql("UPDATE users SET name = 'x' WHERE id = 4")],
    ),
    "SELECT * FROM pairs WHERE u = 1": (
        [sql("INSERT INTO pairs VALUES (2, 2)")],
        [sql("INSERT INTO pairs VALUES (1, 2)")],
    ),
    "SELECT * FROM posts ORDER BY created DESC LIMIT 2": (
        [change("body = 'x'", 98), post(1, created=985)],
        [change("body = 'x'", 99), post(1, created=995), change("created = 2000", 1)],
    ),
    "SELECT * FROM posts WHERE lower(body) = 'b7' AND created > 0": (
        [post(1, body="B8"), post(1, created=0, body="B7")],
        [post(1, body="b7"), change("created = 0", 7)],
    ),
    "SELECT key FROM kv WHERE value ->> '$.email' = 'a@x'": (
        [put("other", {"email": "b@x"})],
        [put("mine", {"email": "a@x"})],
    ),
    "SELECT key FROM kv WHERE key LIKE 'user/%'": (
        [put("users", 1)],
        [put("user/1", 1), put("USER/1", 1)],
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("held", CASES)
@simulated(nodes=5)
async def test_only_writers_of_what_was_read_wait(sim, held):
    await blog(sim)
    free, blocked = CASES[held]
    holder = await sim["n1"].begin(sql(held))
    for write in free:
        async with asyncio.timeout(0.2):
            await sim["n2"].atomic(write)
    waiting = [await still_waiting(sim["n3"].atomic(write), 1.5) for write in blocked]
    await holder.commit()
    await asyncio.gather(*waiting)


@simulated(nodes=3)
async def test_a_writer_inside_a_transaction_waits_and_is_seen_in_deadlocks(sim):
    await blog(sim)
    first = await sim["n1"].begin(sql("SELECT * FROM posts WHERE user_id = 50"))
    second = await sim["n2"].begin(sql("SELECT * FROM posts WHERE user_id = 60"))
    entering = await still_waiting(first.run(change("user_id = 60", 1)))
    with pytest.raises(Deadlock):
        await second.run(post(50))
    await entering
    await first.commit()


@simulated(nodes=3)
async def test_a_reader_waits_for_a_row_that_is_entering_its_range(sim):
    await blog(sim)
    writer = await sim["n1"].begin(post(50))
    reader = await sim["n2"].begin()
    reading = await still_waiting(reader.rows("SELECT body FROM posts WHERE user_id = 50"))
    await writer.commit()
    assert await reading == [["new"]]


@simulated(nodes=3)
async def test_a_range_whose_lock_was_lost_fails_its_transaction(sim):
    await blog(sim)
    reader = await sim["n1"].begin(sql("SELECT * FROM posts WHERE user_id = 50"))
    sim.partition("n1")
    await asyncio.sleep(1)
    await sim["n2"].atomic(post(50))
    sim.heal()
    await sim.healthy()
    with pytest.raises(Conflict):
        await reader.commit(post(50))


@pytest.mark.parametrize("locking", [False, True])
@simulated(nodes=3)
async def test_a_stale_replica_neither_hides_a_row_nor_keeps_one_in_a_range(sim, locking):
    await blog(sim)
    sim.crash("n3")
    await sim["n1"].atomic(change("user_id = 1", 4), change("user_id = 5", 5))
    sim.crash("n2")
    sim.start("n3")
    await sim.healthy()
    sim.hold(Repair)
    reader = await sim["n3"].begin(read_only=not locking)
    query = "SELECT id FROM posts WHERE user_id = 5 ORDER BY created LIMIT 2"
    assert await reader.rows(query) == [[5], [14]]


@pytest.mark.parametrize(("write", "first"), [("user_id = 1", 14), ("created = 999", 14)])
@simulated(nodes=3)
async def test_a_snapshot_waits_for_a_commit_that_takes_a_row_out_of_its_page(sim, write, first):
    await blog(sim)
    applies = sim.hold(Apply)
    await sim["n1"].atomic(change(write, 4))
    query = "SELECT id FROM posts WHERE user_id = 5 ORDER BY created LIMIT 1"
    assert await sim["n2"].rows(query.replace("= 5", "= 6")) == [[5]]
    reading = await still_waiting(sim["n2"].rows(query))
    sim.network.release(applies)
    assert await reading == [[first]]


async def book(via, room, deadlocks):
    while True:
        try:
            txn = await via.begin()
            if not await txn.rows("SELECT 1 FROM bookings WHERE room = ? AND night = 1", [room]):
                await txn.sql("INSERT INTO bookings (room, night) VALUES (?, 1)", [room])
            return await txn.commit()
        except Deadlock:
            deadlocks.append(room)


@simulated(nodes=3)
async def test_bookings_of_different_rooms_never_deadlock_and_no_room_is_booked_twice(sim):
    await sim["n1"].script(
        "CREATE TABLE bookings (id INTEGER PRIMARY KEY, room INT, night INT)",
        "CREATE INDEX by_room ON bookings (room, night)",
    )
    clients, deadlocks = [sim[name] for name in sim.names * 2], []
    for first in range(0, 30, 6):
        await asyncio.gather(*(book(via, first + n, deadlocks) for n, via in enumerate(clients)))
    assert deadlocks == []
    await asyncio.gather(*(book(via, 99, deadlocks) for via in clients))
    assert await sim["n1"].rows("SELECT count(*), count(DISTINCT room) FROM bookings") == [[31, 31]]


async def queue(sim, jobs):
    await sim["n1"].script(
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY, status TEXT, created INT)",
        "CREATE INDEX by_status ON jobs (status, created)",
        f"{NUMBERS.format(jobs)} INSERT INTO jobs SELECT i, 'pending', i FROM n",
    )


NEXT_JOB = "SELECT id FROM jobs WHERE status = 'pending' ORDER BY created LIMIT 1"


@pytest.mark.long
@pytest.mark.parametrize("clause", ["", "FOR UPDATE", "FOR UPDATE SKIP LOCKED"])
@simulated(nodes=3)
async def test_six_workers_claim_each_job_once(sim, clause):
    await queue(sim, 40)
    claim = f"UPDATE jobs SET status = 'running' WHERE id = ({NEXT_JOB} {clause}) RETURNING id"

    async def work(via):
        claimed = []
        while rows := await via.rows(claim):
            claimed += rows[0]
        return claimed

    claimed = await asyncio.gather(*(work(sim[name]) for name in sim.names * 2))
    assert sorted(job for jobs in claimed for job in jobs) == list(range(1, 41))
    assert all(claimed)


@simulated(nodes=5)
async def test_skip_locked_passes_by_locked_rows_of_its_own_select_only(sim):
    await queue(sim, 3)
    holders = [await sim[name].begin() for name in ("n1", "n2", "n3", "n4")]
    found = [await txn.rows(f"{NEXT_JOB} FOR UPDATE SKIP LOCKED") for txn in holders]
    assert found == [[[1]], [[2]], [[3]], []]
    assert await holders[3].rows("SELECT id FROM jobs WHERE id = 2 FOR UPDATE SKIP LOCKED") == []
    await sim["n5"].sql("INSERT INTO jobs VALUES (4, 'pending', 0)")
    counting = f"SELECT ({NEXT_JOB} FOR UPDATE SKIP LOCKED), count(*) FROM jobs WHERE id < 4"
    counted = await still_waiting(holders[3].rows(counting))
    for txn in holders[:3]:
        await txn.rollback()
    assert await counted == [[4, 3]]
    await holders[3].commit()
    await sim["n1"].script("CREATE VIEW v AS SELECT 1")
    with pytest.raises(Unsupported, match="not a stored table"):
        await sim["n1"].sql("SELECT * FROM v FOR UPDATE SKIP LOCKED")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM jobs WHERE id = 1 FOR UPDATE NOWAIT",
        f"{NEXT_JOB} FOR UPDATE NOWAIT",
        f"SELECT ({NEXT_JOB} for update nowait)",
        "SELECT min(id) FROM jobs WHERE created + 0 = 1 FOR UPDATE NOWAIT",
    ],
)
@simulated(nodes=3)
async def test_nowait_fails_its_statement_alone(sim, query):
    await queue(sim, 3)
    holder = await sim["n1"].begin(sql("UPDATE jobs SET created = 1 WHERE id = 1"))
    txn = await sim["n2"].begin(put("kept", 1))
    async with asyncio.timeout(0.2):
        with pytest.raises(LockNotAvailable):
            await txn.sql(query)
    await holder.rollback()
    await asyncio.sleep(0.01)
    assert await txn.rows(query) == [[1]]
    await txn.commit()
    assert await sim["n3"].get("kept") == 1


@pytest.mark.parametrize(
    "choice",
    [
        "FROM jobs WHERE status = 'pending' ORDER BY -created DESC LIMIT 1 FOR UPDATE",
        "FROM jobs WHERE status IN ('pending', 'late') ORDER BY created LIMIT 1 FOR UPDATE",
        "FROM jobs JOIN v WHERE status = 'pending' LIMIT 1 FOR UPDATE OF jobs",
    ],
)
@simulated(nodes=3)
async def test_skip_locked_takes_only_the_rows_that_it_returns(sim, choice):
    await queue(sim, 3)
    await sim["n1"].script("CREATE VIEW v AS SELECT 1")
    holders = [await sim[name].begin() for name in sim.names]
    found = [await txn.rows(f"SELECT id {choice} SKIP LOCKED") for txn in holders]
    assert found == [[[1]], [[2]], [[3]]]
