"""`backup --from-dir`, on what simulated nodes had synced when their power failed."""

import asyncio
import json
from itertools import count

import pytest
from stored_files import contents, rows_in, write_directories

from quorlite.nodes.directory import DATABASE_FILE
from quorlite.nodes.room import SHORT_HISTORY_SECONDS
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.limits import MIB
from support import Cluster, add, put, sql

ACCOUNTS = [f"account/{number}" for number in range(20)]


@pytest.fixture
def salvage(run, tmp_path):
    """Runs a scenario, cuts the power, and gives the command that salvages some of the nodes."""

    def after(scenario, **options):
        with Cluster(**options) as sim:
            sim.run(scenario(sim))
            sim.crash(*sim.processes)
            write_directories(sim, tmp_path, *sim.names)

        def command(names, *more, status=0):
            (tmp_path / "out.db").unlink(missing_ok=True)
            directories = [f"--from-dir={name}" for name in names.split()]
            output = run("backup", "out.db", *directories, *more, status=status)
            assert (tmp_path / "out.db").exists() == (status == 0)
            return output

        return command

    return after


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
def test_a_salvage_is_one_snapshot(salvage, tmp_path, seed):
    acknowledged = {}

    async def scenario(sim):
        await sim["n1"].atomic(*(put(account, 0) for account in ACCOUNTS))
        await sim["n1"].sql("CREATE TABLE moves (id INTEGER PRIMARY KEY, source, target)")

        async def transfer():
            for number in count():
                source, target = sim.random.sample(ACCOUNTS, 2)
                record = sql("INSERT INTO moves VALUES (?, ?, ?)", [number, source, target])
                try:
                    done = await sim["n1"].atomic(add(source, -1), add(target, 1), record)
                except QuorliteError:
                    return
                acknowledged[number] = done["version"]
                await asyncio.sleep(0.02)

        transfers = asyncio.ensure_future(transfer())
        await asyncio.sleep(1.3)
        # The two that are kept stop at different moments, so one needs the other's history.
        sim.crash("n4")
        await asyncio.sleep(0.9)
        sim.crash("n1")
        await transfers

    command = salvage(scenario, nodes=5, seed=seed)
    before = contents(tmp_path / "n1") | contents(tmp_path / "n4")
    output = command("n1 n4")
    assert contents(tmp_path / "n1") | contents(tmp_path / "n4") == before
    [[version]] = rows_in("out.db", "SELECT json_extract(facts, '$.version') FROM quorlite_backup")
    assert f"after version {version} (about" in output
    assert "may be lost. The directories show commits until" in output
    moves = rows_in("out.db", "SELECT * FROM moves")
    assert [move[0] for move in moves] == [n for n, at in acknowledged.items() if at <= version]
    assert 0 < len(moves) < len(acknowledged)
    assert {key: json.loads(value) for key, value in rows_in("out.db", "SELECT * FROM kv")} == {
        account: sum((target == account) - (source == account) for _, source, target in moves)
        for account in ACCOUNTS
    }


def test_a_salvage_keeps_the_highest_id_though_its_node_missed_the_row(salvage):
    async def scenario(sim):
        await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT)")
        sim.crash("n3")
        await sim["n1"].script("INSERT INTO t VALUES (1), (40)", "DELETE FROM t WHERE id = 40")
        await sim.restart("n3")
        await asyncio.sleep(2)

    salvage(scenario, shards=4)("n3")
    assert rows_in("out.db", "SELECT * FROM sqlite_sequence") == [["t", 40]]


def test_what_no_directory_has_is_named(salvage):
    async def scenario(sim):
        await sim["n1"].atomic(*(put(account, 0) for account in ACCOUNTS))
        await sim["n1"].script(
            "CREATE TABLE alone (a) WITH (nodes = 'n2')", "INSERT INTO alone VALUES (1)"
        )
        await sim["n1"].script("CREATE TABLE everywhere (a) WITH (replicas = 'all')")
        await asyncio.sleep(2)

    command = salvage(scenario, nodes=5)
    output = command("n2 n4")
    assert "Backed up 21 rows" in output
    assert "The directories show none" in output
    [[facts]] = rows_in("out.db", "SELECT facts FROM quorlite_backup")
    placements = [(table["replicas"], table["nodes"]) for table in json.loads(facts)["tables"]]
    assert placements == [(None, []), (1, ["n2"]), ("all", [])]
    assert 'No directory has 1 of the 1 shard of "alone"' in command("n1 n4", status=1)
    assert 'of "alone"' in command("n1 n4", "--best-effort")
    assert rows_in("out.db", "SELECT count(*), (SELECT a FROM alone) FROM kv") == [[20, None]]
    assert 'of the 64 shards of "kv"' in command("n2", status=1)
    assert "No directory has the schema" in command("n4 n5", status=1)


def test_copies_too_far_apart_are_refused_or_said_to_be(salvage):
    async def scenario(sim):
        await sim["n1"].script("CREATE TABLE t (id INTEGER PRIMARY KEY, name UNIQUE)")
        insert = "INSERT INTO t SELECT ? + key, value FROM json_each(?)"
        await sim["n1"].sql(insert, [0, json.dumps(ACCOUNTS)])
        await asyncio.sleep(2)
        sim.crash("n4")
        await sim["n1"].atomic(sql("DELETE FROM t"), sql(insert, [100, json.dumps(ACCOUNTS)]))
        await asyncio.sleep(4)

    command = salvage(scenario, nodes=5, history_seconds=1)
    assert "in n4 only as of version" in command("n1 n4", status=1)
    output = command("n1 n4", "--best-effort")
    assert "may be there in part" in output
    assert 'Kept in quorlite_backup_aside, for the restore: 5 rows of "t"' in output
    assert rows_in("out.db", "PRAGMA integrity_check") == [["ok"]]
    # A directory that is far behind does no harm where others have its shards.
    assert "Backed up 20 rows" in command("n1 n3 n4")
    assert rows_in("out.db", "SELECT min(id) FROM t") == [[100]]


def test_a_node_that_fell_behind_on_a_full_disk_still_gives_its_rows(salvage):
    async def scenario(sim):
        await sim["n1"].atomic(*(put(account, 0) for account in ACCOUNTS))
        await asyncio.sleep(2)
        sim.disks["n3"].crowded, sim.disks["n3"].capacity = True, 8 * MIB
        await asyncio.sleep(1)
        await sim["n1"].put("missed", "x" * 900_000)
        await sim["n1"].delete(ACCOUNTS[0])
        await asyncio.sleep(SHORT_HISTORY_SECONDS + 3)

    command = salvage(scenario, shards=1)
    assert "only in n3, which has missed writes" in command("n3", status=1)
    assert "may be there in part" in command("n3", "--best-effort")
    assert {key for (key,) in rows_in("out.db", "SELECT key FROM kv")} == {*ACCOUNTS[1:]}
    assert "Backed up 20 rows" in command("n1 n3")


def test_directories_that_cannot_serve(salvage, run, tmp_path, small_node):
    async def scenario(sim):
        await sim["n1"].put("k", 1)
        await asyncio.sleep(2)

    command = salvage(scenario)
    with Cluster(seed=1) as other:
        write_directories(other, tmp_path / "other", "n1")
    assert "different clusters" in command("n1 other/n1", status=1)
    assert "has no quorlite.db" in command("other", status=1)
    assert "stop it first" in command("", f"--from-dir={small_node.directory / 'n1'}", status=1)
    rows_in(f"n2/{DATABASE_FILE}", "PRAGMA user_version = 99")
    assert "format 99" in command("n1 n2", status=1)
    damaged = tmp_path / "n3" / DATABASE_FILE
    damaged.write_bytes(damaged.read_bytes()[:10_000])
    assert "n3 cannot be read" in command("n1 n3", status=1)
    assert "Backed up 1 row" in command("n1")
    assert "out.db exists" in run("backup", "out.db", "--from-dir=n1", status=1)


def test_a_salvage_keeps_triggers_and_settings(salvage, run, empty_db):
    async def scenario(sim):
        await sim["n1"].script(
            "CREATE TABLE t (n)",
            "CREATE TRIGGER t AFTER INSERT ON t BEGIN UPDATE t SET n = n + 1; END",
            "INSERT INTO t VALUES (1)",
            "PRAGMA user_version = 7",
        )
        await sim["n1"].post("/v1/cluster/set", foreign_keys=False)
        await asyncio.sleep(2)

    salvage(scenario, nodes=3)("n1")
    run("restore", "out.db")
    empty_db.sql("INSERT INTO t VALUES (10)")
    assert empty_db.sql("SELECT * FROM t ORDER BY 1").rows == [[3], [11]]
    assert empty_db.sql("SELECT * FROM pragma_user_version, pragma_foreign_keys").rows == [[7, 0]]
