"""Two connections at once: BEGIN's kinds, judged by `sqlite3` in WAL mode, and lost updates."""

import sqlite3
from array import array
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import pytest
from protected import READ_TOKEN

from quorlite import dbapi
from quorlite.dbapi import _row_memory
from quorlite.protocol.answers.data import OverwrittenRows, ShownRows

READ = "SELECT v FROM {t} WHERE id = 1"
WRITE = "UPDATE {t} SET v = 90 WHERE id = 1"
OTHERS_WRITE = "other: UPDATE {t} SET v = v + 50 WHERE id = 1"
BUSY = ("database is locked", sqlite3.SQLITE_BUSY)


@pytest.fixture
def play(cluster, table, tmp_path):
    """Run steps on a fresh table, and give what each step gave and the rows that were left."""

    def run(steps, module=dbapi, **options):
        target = cluster.url if module is dbapi else tmp_path / "reference.db"
        with ExitStack() as stack:
            mine = stack.enter_context(closing(module.connect(target, **options)))
            other = stack.enter_context(closing(module.connect(target, isolation_level=None)))
            if module is sqlite3:
                other.execute("PRAGMA journal_mode = WAL")
                other.execute(f"CREATE TABLE IF NOT EXISTS {table} (id INTEGER PRIMARY KEY, v)")
            other.execute(f"REPLACE INTO {table} VALUES (1, 100), (2, 100)")
            seen = [take(step, mine, other) for step in steps]
            return seen, other.execute(f"SELECT v FROM {table} ORDER BY id").fetchall()

    def take(step, mine, other):
        try:
            if callable(step):
                step(mine, table)
                return None
            connection = other if step.startswith("other: ") else mine
            return connection.execute(step.removeprefix("other: ").format(t=table)).fetchall()
        except sqlite3.OperationalError as error:
            return str(error), error.sqlite_errorcode & 0xFF

    return run


def commit(connection, table):
    connection.commit()


def rollback(connection, table):
    connection.rollback()


def by_hand(connection, table):
    connection.isolation_level = ""


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, ["BEGIN", READ, OTHERS_WRITE, READ, WRITE, rollback, "BEGIN", READ, WRITE, commit]),
        ({}, ["BEGIN DEFERRED", OTHERS_WRITE, READ, OTHERS_WRITE, READ, "COMMIT", READ]),
        ({}, ["BEGIN", OTHERS_WRITE, WRITE, READ, commit]),
        ({"isolation_level": None}, ["BEGIN", READ, OTHERS_WRITE, WRITE, "ROLLBACK"]),
        ({"isolation_level": None}, [READ, OTHERS_WRITE, WRITE]),
        ({"isolation_level": ""}, [READ, OTHERS_WRITE, WRITE, commit]),
        ({"isolation_level": "DEFERRED"}, [READ, OTHERS_WRITE, WRITE, commit]),
        ({"isolation_level": "IMMEDIATE"}, [READ, OTHERS_WRITE, WRITE, commit]),
        ({}, [READ, OTHERS_WRITE, by_hand, WRITE, commit]),
        # By default too, nothing differs unless an update would be lost.
        ({}, [READ, OTHERS_WRITE, READ, WRITE, commit]),
        ({}, [READ, OTHERS_WRITE, "SELECT * FROM {t}", WRITE, commit]),
        ({}, [READ, OTHERS_WRITE, commit, WRITE, commit]),
        ({}, [READ, WRITE, WRITE, commit, WRITE, READ, rollback, WRITE, commit]),
        ({}, [READ, OTHERS_WRITE, "UPDATE {t} SET v = 0 WHERE id = 2", READ, WRITE, commit]),
        ({}, [READ, OTHERS_WRITE, WRITE + " AND v = 100", commit]),
        ({}, ["SELECT v FROM {t} ORDER BY v, -id LIMIT 1", OTHERS_WRITE, WRITE, commit]),
        ({}, ["SELECT count(*), sum(v) FROM {t}", OTHERS_WRITE, WRITE, commit]),
    ],
)
def test_it_behaves_as_sqlite3_does(play, options, steps):
    assert play(steps, **options) == play(steps, sqlite3, **options)


def test_without_autocommit_every_transaction_is_deferred(play):
    steps = [READ, OTHERS_WRITE, READ, WRITE, rollback, READ, WRITE, commit]
    seen, rows = play(steps, autocommit=False)
    assert seen == [[(100,)], [], [(100,)], BUSY, None, [(150,)], [], None]
    assert rows == [(90,), (100,)]
    assert play([READ, OTHERS_WRITE, WRITE], autocommit=True)[1] == [(90,), (100,)]


@pytest.mark.parametrize(
    "steps",
    [
        [READ, OTHERS_WRITE, WRITE],
        ["SELECT v FROM {t} WHERE v > 0", OTHERS_WRITE, "UPDATE {t} SET v = 90 WHERE v > 0"],
        [READ, OTHERS_WRITE, "SELECT count(*) FROM {t}", "DELETE FROM {t} WHERE id = 1"],
        [READ, OTHERS_WRITE, "REPLACE INTO {t} VALUES (1, 90)"],
        [READ, OTHERS_WRITE, WRITE, rollback, WRITE],
        [READ, OTHERS_WRITE, "other: ALTER TABLE {t} SET (shard_key = 'v')", WRITE],
        ["UPDATE {t} SET v = 0 WHERE id = 2", READ, rollback, OTHERS_WRITE, WRITE],
        [
            READ,
            OTHERS_WRITE,
            lambda c, t: c.executemany(f"DELETE FROM {t} WHERE id = ?", [[2], [1]]),
        ],
        [READ, OTHERS_WRITE, lambda c, t: c.executescript(WRITE.format(t=t))],
    ],
)
def test_by_default_a_write_does_not_overwrite_a_change_that_was_never_read(play, steps):
    seen, rows = play([*steps, commit])
    assert seen[-2:] == [BUSY, None]
    assert rows == [(150,), (100,)]


def test_a_refused_write_takes_earlier_ones_with_it_and_says_so_until_the_rollback(play):
    earlier = "UPDATE {t} SET v = 0 WHERE id = 2"
    seen, rows = play([READ, OTHERS_WRITE, earlier, WRITE, commit, rollback, READ, WRITE, commit])
    assert seen[3:] == [BUSY, BUSY, None, [(150,)], [], None]
    assert rows == [(90,), (100,)]


def test_a_scripts_own_writes_raise_no_alarm(play):
    steps = [READ, lambda c, t: c.executescript(WRITE.format(t=t)), WRITE, commit]
    assert play(steps) == ([[(100,)], None, [], None], [(90,), (100,)])


@pytest.mark.parametrize("kind", ["IMMEDIATE", "EXCLUSIVE"])
def test_an_immediate_transaction_locks_as_it_reads(cluster, table, kind):
    with (
        closing(dbapi.connect(cluster.url)) as mine,
        closing(dbapi.connect(cluster.url, autocommit=True)) as other,
        ThreadPoolExecutor(1) as thread,
    ):
        mine.execute(f"BEGIN {kind}")
        mine.execute(READ.format(t=table))
        insert = thread.submit(other.execute, f"INSERT INTO {table} VALUES (1, 1)")
        assert wait([insert], 0.1).not_done
        mine.execute(f"INSERT INTO {table} VALUES (2, 2)")
        mine.commit()
        assert insert.result().rowcount == 1


@pytest.mark.parametrize(
    "read",
    [
        READ,
        "SELECT max(v) FROM {t};",
        "WITH c AS (SELECT v FROM {t} WHERE id = 1) SELECT * FROM c -- comment",
        "VALUES ((SELECT v FROM {t} WHERE id = 1))",
    ],
)
def test_immediate_transactions_that_write_what_they_read_take_turns(cluster, table, read):
    def increment(connection):
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            [[value]] = connection.execute(read.format(t=table))
            connection.execute(f"UPDATE {table} SET v = ? WHERE id = 1", [value + 1])

    with (
        closing(dbapi.connect(cluster.url)) as mine,
        closing(dbapi.connect(cluster.url)) as other,
        ThreadPoolExecutor(1) as thread,
    ):
        mine.executescript(f"INSERT INTO {table} VALUES (1, 0); BEGIN IMMEDIATE")
        assert mine.execute(read.format(t=table)).fetchall() == [(0,)]
        assert other.execute(read.format(t=table)).fetchall() == [(0,)]
        second = thread.submit(increment, other)
        assert wait([second], 0.1).not_done
        mine.execute(f"UPDATE {table} SET v = 1 WHERE id = 1")
        mine.commit()
        second.result()
        assert mine.execute(READ.format(t=table)).fetchall() == [(2,)]


def test_the_read_only_token_may_begin_and_not_write(protected):
    access = protected.access | {"token": READ_TOKEN}
    with closing(dbapi.connect(protected.url, **access)) as connection:
        connection.execute("BEGIN")
        assert connection.execute("SELECT 1 FROM kv WHERE key = 'absent'").fetchall() == []
        with pytest.raises(dbapi.OperationalError, match="read-only"):
            connection.execute("DELETE FROM kv WHERE key = 'absent'")


def test_the_memory_keeps_each_rows_latest_read_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(_row_memory, "RECENT_ROWS", 4)
    monkeypatch.setattr(_row_memory, "MOST_ROWS", 8)
    memory = _row_memory.RowMemory()

    def read(version, *names):
        memory.add(ShownRows(array("Q", names).tobytes(), version))

    def stale(version):
        written = (OverwrittenRows(array("Q", [name]).tobytes(), [version]) for name in range(20))
        return [name for name, rows in enumerate(written) if memory.has_stale(rows)]

    for _ in range(100):
        read(10, 9, 1, 5)
    read(20, 3)
    read(30, 5, 2, 4, 6)
    read(40, 4)
    assert (stale(10), stale(15), stale(35)) == ([], [1, 9], [1, 2, 3, 5, 6, 9])
    read(50, 11, 12, 13)
    assert stale(99) == [2, 4, 5, 6, 11, 12, 13]
    unnamed = [memory.has_stale(OverwrittenRows(b"", [], version)) for version in (30, 31)]
    assert unnamed == [False, True]
