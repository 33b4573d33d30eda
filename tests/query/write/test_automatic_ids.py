"""One client's automatic ids and `sqlite_sequence` are SQLite's, whichever nodes it uses."""

from contextlib import closing
from itertools import cycle

import apsw
import pytest

from quorlite.protocol.errors import ConstraintViolation, SqlError
from support import simulated, sql

HIGHEST = 2**63 - 1
PLAIN = "CREATE TABLE t (id INTEGER PRIMARY KEY, v UNIQUE)"
COUNTED = "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, v UNIQUE)"
HIDDEN = "CREATE TABLE t (v TEXT PRIMARY KEY)"
SEQUENCE = "SELECT * FROM sqlite_sequence ORDER BY name"


def insert(*values, verb="INSERT"):
    return f"{verb} INTO t (v) VALUES {', '.join(f'({value})' for value in values)}"


INSERTS = [
    *map(insert, range(4)),
    insert(0),
    insert(4, 5),
    insert(6, 0),
    insert(0, 7, 1, 8, verb="INSERT OR IGNORE"),
    insert(2, 9) + " ON CONFLICT DO UPDATE SET v = v",
    insert(3, verb="REPLACE"),
    ["BEGIN", insert(10), insert(11), "ROLLBACK"],
    ["BEGIN", insert(10), insert(0), insert(11), "COMMIT"],
    "INSERT INTO t (v) SELECT v + 100 FROM t ORDER BY rowid",
    insert(12),
]
BY_HAND = [
    "INSERT INTO t VALUES (NULL, 1), (10, 2), (NULL, 3), (5, 4), (NULL, 5)",
    insert(6),
    "INSERT INTO t VALUES (100, 7)",
    insert(8),
    "UPDATE t SET id = 200 WHERE v = 1",
    insert(9),
    ["BEGIN", "INSERT INTO t VALUES (5000, 10)", insert(11), "ROLLBACK"],
    insert(12),
    f"INSERT INTO t VALUES ({2**62 + 5}, 13)",
    insert(14),
    f"INSERT INTO t VALUES ({HIGHEST - 1}, 15)",
    insert(16),
]
RENUMBERED = [
    SEQUENCE,
    insert(1, 2, 3),
    "INSERT INTO t VALUES (50, 4)",
    "DELETE FROM t WHERE id > 2",
    SEQUENCE,
    ["BEGIN", insert(5), SEQUENCE, "ROLLBACK"],
    ["BEGIN", "DELETE FROM sqlite_sequence", insert(5), SEQUENCE, "ROLLBACK"],
    insert(5),
    "UPDATE sqlite_sequence SET seq = seq + 100",
    insert(6),
    "UPDATE sqlite_sequence SET seq = 1",
    SEQUENCE,
    insert(7),
    ["BEGIN", "DELETE FROM t", "UPDATE sqlite_sequence SET seq = 0", SEQUENCE, insert(1), "COMMIT"],
    *map(insert, (2, 3, 4)),
    "DELETE FROM sqlite_sequence WHERE name = 't'",
    "DELETE FROM t",
    SEQUENCE,
    insert(1),
    "ALTER TABLE t RENAME TO u",
    SEQUENCE,
    "ALTER TABLE u RENAME TO t",
    insert(2),
    f"UPDATE sqlite_sequence SET seq = {HIGHEST - 1}",
    insert(3),
    insert(4),
]
REBUILT = [
    insert(1, 2, 3),
    "DELETE FROM t WHERE id = 3",
    [
        "BEGIN",
        COUNTED.replace(" t ", " new_t "),
        "INSERT INTO new_t SELECT * FROM t",
        "DROP TABLE t",
        "ALTER TABLE new_t RENAME TO t",
        "COMMIT",
    ],
    SEQUENCE,
    insert(4),
    "DROP TABLE t",
    ["BEGIN", COUNTED, "INSERT INTO sqlite_sequence VALUES ('t', 70)", insert(1), "COMMIT"],
    insert(2),
    SEQUENCE,
]


async def compare(sim, script):
    """Run each statement or transaction through the next node, and in SQLite."""
    with closing(apsw.Connection("")) as judge:

        async def both(run, statement):
            try:
                wanted = [list(row) for row in judge.execute(statement)]
            except (apsw.ConstraintError, apsw.FullError) as failure:
                with pytest.raises((ConstraintViolation, SqlError), match=str(failure)):
                    await run(statement)
            else:
                assert await run(statement) == wanted, statement

        for step, name in zip(script, cycle(sim.names)):
            if isinstance(step, str):
                await both(sim[name].rows, step)
            else:
                judge.execute(step[0])
                txn = await sim[name].begin()
                for statement in step[1:-1]:
                    await both(txn.rows, statement)
                judge.execute(step[-1])
                await (txn.commit() if step[-1] == "COMMIT" else txn.rollback())
            if judge.table_exists("main", "t") and step is not SEQUENCE:
                await both(sim[name].rows, "SELECT rowid, v FROM t ORDER BY 1")


@pytest.mark.long
@pytest.mark.parametrize(
    "script",
    [
        [PLAIN, *INSERTS],
        [COUNTED, *INSERTS, SEQUENCE],
        [HIDDEN, *INSERTS],
        [PLAIN, *BY_HAND],
        [COUNTED, *RENUMBERED],
        [COUNTED, *REBUILT],
    ],
    ids=["plain", "counted", "hidden", "by hand", "renumbered", "rebuilt"],
)
@simulated(nodes=3, shards=4)
async def test_one_client_gets_the_ids_of_sqlite(sim, script):
    await compare(sim, script)


@simulated(nodes=1, replicas=1, shards=4)
async def test_one_node_gives_the_ids_of_sqlite(sim):
    await compare(sim, [PLAIN, *INSERTS])


@simulated(nodes=3, shards=4)
async def test_ids_that_triggers_and_savepoints_use_are_those_of_sqlite(sim):
    trigger = "CREATE TRIGGER noted AFTER INSERT ON u BEGIN INSERT INTO t (v) VALUES (new.id); END"
    undone = ["BEGIN", insert(50), "SAVEPOINT s", insert(51), insert(52), "ROLLBACK TO s"]
    await compare(
        sim,
        [
            *(PLAIN, PLAIN.replace(" t ", " u "), trigger),
            *(f"INSERT INTO u (v) VALUES ({n}), (-{n})" for n in (1, 2, 3)),
            [*undone, insert(53), "COMMIT"],
            insert(54),
        ],
    )


@simulated(nodes=3, shards=4)
async def test_a_table_without_autoincrement_outlasts_the_highest_ids(sim):
    await sim["n1"].script(PLAIN, insert(1), f"INSERT INTO t VALUES ({HIGHEST}, 2)")
    assert (await sim["n2"].sql(insert(3)))["last_insert_id"] == 2
    await sim["n3"].sql(f"INSERT INTO t VALUES ({HIGHEST - 1}, 4)")
    for value, name in enumerate(sim.names, 5):
        await sim[name].sql(insert(value, -value))
        await sim[name].sql(insert(value * 10))
    assert await sim["n1"].rows("SELECT count(DISTINCT id), min(id) FROM t") == [[13, 1]]


@simulated(nodes=3, shards=4)
async def test_a_table_that_is_placed_anew_keeps_its_highest_id(sim):
    await sim["n1"].script(COUNTED, insert(1, 2, 3), "DELETE FROM t WHERE id = 3")
    await sim["n2"].sql("ALTER TABLE t SET (shard_key = 'v')")
    assert (await sim["n3"].sql(insert(4)))["last_insert_id"] == 4
    await sim["n1"].script("DELETE FROM t WHERE id = 4", "DELETE FROM sqlite_sequence")
    assert (await sim["n2"].sql(insert(5)))["last_insert_id"] == 3


@simulated(nodes=3, shards=4)
async def test_the_inserts_of_one_request_get_consecutive_ids(sim):
    await sim["n1"].sql(PLAIN)
    values = iter(range(100))
    for name, size in zip(sim.names * 2, (3, 30, 5, 20, 2, 1), strict=True):
        given = "INSERT INTO t VALUES (?, ?)"
        await sim[name].atomic(*[sql(given, [None, next(values)]) for _ in range(size)])
    assert await sim["n1"].rows("SELECT count(*), sum(id = v + 1) FROM t") == [[61, 61]]


@simulated()
async def test_sqlite_sequence_outlives_the_last_table_that_used_it(sim):
    via, listed = sim["n1"], "SELECT name FROM sqlite_master WHERE name = 'sqlite_sequence'"
    create = "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT)"
    txn = await via.begin()
    for statement in (create, "DROP TABLE t"):
        await txn.sql(statement)
    assert await txn.rows(listed) == [["sqlite_sequence"]]
    await txn.rollback()
    assert await via.rows(listed) == []

    await via.script(create, "INSERT INTO t VALUES (5)", "DROP TABLE t")
    await via.script("DELETE FROM sqlite_sequence", "INSERT INTO sqlite_sequence VALUES ('x', 9)")
    assert await via.rows("SELECT * FROM sqlite_sequence") == []
    await via.script(create, "INSERT INTO t DEFAULT VALUES")
    assert await sim["n2"].rows("SELECT * FROM sqlite_sequence") == [["t", 1]]
