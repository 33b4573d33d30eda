import os
import signal
import sqlite3
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import msgspec
import pytest
from protected import READ_TOKEN
from stored_files import contents, rows_in

import quorlite
from quorlite._transport.router import Router
from quorlite.cli.backup import restore
from quorlite.cli.common.interrupts import Interrupted
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.cli.transfer.placement_options import placed
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.nodes.sqlite import connect
from quorlite.protocol.answers.bulk import TableFacts
from quorlite.protocol.backup_api import UNFINISHED_TABLE

STATEMENTS = [
    "CREATE TABLE anything (v, n NUMERIC) WITH (replicas = 'all')",
    "INSERT INTO anything (rowid, v, n) VALUES (-3, x'00ff', 1), (5, 4.0, 1.5), (6, '4', 'x'), "
    "(70, 9e999, NULL), (71, -9223372036854775808, NULL), (72, 'a' || char(0) || 'b', x'')",
    'CREATE TABLE "the ""log""/é?" (id INTEGER PRIMARY KEY AUTOINCREMENT, line TEXT UNIQUE, '
    "size AS (length(line)), loud AS (upper(line)) STORED)",
    'INSERT INTO "the ""log""/é?" (id, line) VALUES (1, \'a\'), (5000, \'gone\')',
    'DELETE FROM "the ""log""/é?" WHERE id = 5000',
    "CREATE TABLE pairs (a TEXT COLLATE NOCASE, b INT, PRIMARY KEY (a, b DESC)) WITHOUT ROWID "
    "WITH (shard_key = 'a', nodes = 'n2,n3')",
    "INSERT INTO pairs VALUES ('a', 1), ('A', 2)",
    "CREATE UNIQUE INDEX positive ON pairs (b) WHERE b > 0",
    "CREATE TABLE loose (code TEXT PRIMARY KEY, gone, v)",
    "INSERT INTO loose VALUES ('y', 0, 0), ('z', 0, 1), (NULL, 0, 2), (NULL, 0, 3)",
    "DELETE FROM loose WHERE v = 0",
    "ALTER TABLE loose DROP gone",
    "ALTER TABLE loose ADD added DEFAULT 'later'",
    "CREATE INDEX by_v ON loose (v)",
    "CREATE TABLE hidden (rowid TEXT, v ANY) STRICT WITH (shard_key = 'v', replicas = 2)",
    "INSERT INTO hidden VALUES ('dropped', 0), ('mine', '1')",
    "DELETE FROM hidden WHERE v = 0",
    "CREATE TABLE quorlite_backup (mine)",
    "CREATE VIEW outer_view AS SELECT * FROM inner_view",
    "CREATE VIEW inner_view AS SELECT code FROM loose WHERE v = 1",
    "CREATE VIEW broken AS SELECT * FROM absent",
    """INSERT INTO kv VALUES ('spaced', ' [4.10,  1e999] '), ('a' || char(0), 'null')""",
]
QUERIES = [
    "SELECT rowid, * FROM anything ORDER BY 1",
    'SELECT * FROM "the ""log""/é?"',
    "SELECT * FROM pairs ORDER BY b",
    "SELECT rowid, * FROM loose ORDER BY v",
    "SELECT _rowid_, * FROM hidden",
    "SELECT * FROM outer_view",
    "SELECT * FROM kv ORDER BY key",
    "SELECT name, rtrim(sql) FROM sqlite_master WHERE name NOT GLOB 'sqlite_*' "
    "AND name <> 'kv' "
    "AND name NOT GLOB 'quorlite_backup_*' ORDER BY 1",
]


@pytest.fixture
def between_pages(monkeypatch):
    """Has a function called, with the table's name, before each table is read."""
    pages = BackupCalls.pages

    def install(action):
        def interrupted(calls, version, table, database):
            action(table)
            return pages(calls, version, table, database)

        monkeypatch.setattr(BackupCalls, "pages", interrupted)

    return install


@pytest.fixture
def small_backup(run, empty_db, start_afresh):
    empty_db.sql("CREATE TABLE t (a TEXT PRIMARY KEY, b) WITH (shard_key = 'b')")
    empty_db.sql("CREATE INDEX i ON t (b)")
    empty_db.sql("INSERT INTO t SELECT 'text ' || value, key FROM json_each('[1,2,3,4,5]')")
    empty_db.put("k", 1)
    run("backup", "small.db")
    start_afresh()
    return Path("small.db")


def facts_of(db, version=None):
    manifest = BackupCalls(db).manifest(version or db.sql("SELECT 1").version)
    return {table.name: table for table in manifest.tables}


def is_collected(db, version):
    try:
        facts_of(db, version)
    except quorlite.SnapshotTooOld:
        return True
    return False


def complete_through(directory):
    """Give 0 for a running node whose files cannot be read, as they cannot while it writes them."""
    try:
        [[marks]] = rows_in(
            directory / DATABASE_FILE, "SELECT value FROM facts WHERE name = 'complete'"
        )
    except sqlite3.DatabaseError:
        return 0
    return min(msgspec.msgpack.decode(marks).values(), default=0)


@pytest.mark.long
def test_a_cluster_is_restored_into_a_smaller_one_while_writers_outlast_the_history(
    run, empty_db, stored, between_pages, wait_until
):
    limits = {"history_seconds": 0.5, "idle_transaction_seconds": 2}
    with quorlite.local_cluster(3, limits=limits) as source, quorlite.connect(source.url) as db:
        for statement in STATEMENTS:
            db.sql(statement)
        expected = [repr(db.sql(query).rows) for query in QUERIES]
        earlier = db.sql("SELECT 1").version
        db.atomic([{"op": "put", "key": "brief", "value": 1}, {"op": "delete", "key": "brief"}])

        def overwrite(table):
            if table == "kv":
                db.delete_range("")
                db.sql("DROP TABLE pairs")
                db.sql("UPDATE anything SET v = 0")
                time.sleep(3.5)
                wait_until(lambda: is_collected(db, earlier))

        between_pages(overwrite)
        assert "Backed up 15 rows" in run("backup", "all.db", "--url", source.url)
    assert os.listdir() == ["all.db"]
    assert rows_in("all.db", "PRAGMA integrity_check") == [["ok"]]
    assert [repr(rows_in("all.db", query)) for query in QUERIES] == expected
    assert rows_in("all.db", "SELECT seq >= 5000 FROM sqlite_sequence") == [[1]]

    output = run("restore", "all.db")
    assert '"pairs" was on n2, n3' in output
    assert '"hidden" had 2 replicas, and this cluster has 1 node' in output
    assert [stored(query) for query in QUERIES] == expected
    keys = {name: table.shard_key for name, table in facts_of(empty_db).items()}
    assert (keys["pairs"], keys["hidden"], keys["loose"]) == (["a"], ["v"], ["code"])
    with pytest.raises(quorlite.ConstraintViolation):
        empty_db.sql("INSERT INTO pairs VALUES ('b', 2)")
    for table, used in [('"the ""log""/é?"', 5000), ("loose", 4), ("hidden", 2), ("anything", 72)]:
        assert empty_db.sql(f"INSERT INTO {table} DEFAULT VALUES").last_insert_id > used


@pytest.mark.long
def test_a_majority_lost_for_good(run, empty_db, between_pages, wait_until):
    with quorlite.local_cluster(3) as old, quorlite.connect(old.url) as db:
        # As far as versions can tell, every clock of the new clusters is a year behind.
        BackupCalls(db).raise_clock(db.put("k", "backed up") + 365 * 86400 * 10**6)
        db.sql("CREATE TABLE t (a) WITH (nodes = 'n2,n3')")
        db.sql("INSERT INTO t VALUES (1)")
        between_pages(lambda table: table == "kv" and old.kill("n1"))
        assert "Backed up 2 rows" in run("backup", "last.db", "--url", old.url)
        noted = [db.put("k", "later") for _ in range(30)]
        wait_until(lambda: complete_through(old.directory / "n3") >= noted[-1])

        backups = contents(Path())
        between_pages(lambda table: [old.kill(name) for name in ("n2", "n3")])
        assert "No backup was written" in run("backup", "last.db", "--url", old.url, status=1)
        assert contents(Path()) == backups

        left = contents(old.directory / "n3")
        assert any(path.name.endswith("-wal") and data for path, data in left.items())
        run("backup", "salvaged.db", "--from-dir", str(old.directory / "n3"))
        assert contents(old.directory / "n3") == left

    for file, value in [("last.db", "backed up"), ("salvaged.db", "later")]:
        with quorlite.local_cluster(1) as new, quorlite.connect(new.url) as db:
            run("restore", file, "--url", new.url)
            assert (db.get("k"), db.sql("SELECT * FROM t").rows) == (value, [[1]])
            assert db.get_item("k").version > max(noted)
            db.put("k", "written again")
            with pytest.raises(quorlite.CheckFailed):
                db.put("k", "on a version of the old cluster", if_version=noted[-1])


@pytest.mark.parametrize(
    "error, status, message",
    [
        (quorlite.SnapshotTooOld("Gone."), 1, "history is gone"),
        (Interrupted(signal.SIGTERM), 1, "Aborted"),
    ],
)
def test_a_failed_backup_leaves_no_file(run, between_pages, error, status, message):
    def fail(table):
        raise error

    between_pages(fail)
    assert message in run("backup", "out.db", status=status)
    assert os.listdir() == []


def test_the_read_token_is_enough_to_back_up_and_to_hold(
    run, protected, between_pages, wait_until, monkeypatch
):
    call, answered = Router.call_coordinator, []

    async def noting(*arguments, **options):
        answered.append(await call(*arguments, **options))

    monkeypatch.setattr(Router, "call_coordinator", noting)
    monkeypatch.setenv("QUORLITE_TOKEN", READ_TOKEN)
    monkeypatch.setenv("QUORLITE_CA_FILE", str(protected.ca_file))
    between_pages(lambda table: wait_until(lambda: answered))
    assert "Backed up" in run("backup", "out.db", "--url", protected.url)
    with quorlite.connect(protected.url) as db, pytest.raises(quorlite.Forbidden):
        BackupCalls(db).raise_clock(1)


@pytest.mark.long
def test_only_a_backup_of_the_same_cluster_is_replaced(run, empty_db, cli, cluster):
    Path("out.db").touch()
    run("backup", "out.db")
    empty_db.put("k", 1)
    assert "Backed up 1 row" in run("backup", "out.db")
    Path("notes.txt").write_text("mine")
    before = contents(Path())
    for arguments in (["out.db", "--url", cluster.url], ["notes.txt"]):
        assert "is not a backup of this cluster" in run("backup", *arguments, status=1)
    assert contents(Path()) == before
    with open("piped.db", "wb") as piped:
        assert cli.spawn("backup", "-", stdout=piped).wait() == 0
    assert rows_in("piped.db", "SELECT * FROM kv") == [["k", "1"]]


@pytest.mark.parametrize(
    "statement, named",
    [
        ("INSERT INTO kv VALUES ('mine', '1')", 'the key "mine"'),
        ("CREATE VIEW mine AS SELECT 1", 'view "mine"'),
    ],
)
def test_a_cluster_that_is_not_empty_is_refused(run, small_backup, empty_db, statement, named):
    version = empty_db.sql(statement).version
    output = run("restore", "small.db", status=1)
    assert "not empty" in output and named in output
    assert empty_db.sql("SELECT 1").version == version


def test_a_restore_continues_after_a_failure_at_every_step(
    run, small_backup, empty_db, stored, monkeypatch
):
    run("backup", "other.db")
    commit, calls = BackupCalls.commit, count()

    def flaky(self, statements):
        # By turns, a batch is lost on its way or its answer is.
        if next(calls) % 2:
            commit(self, statements)
        raise quorlite.OutcomeUnknown("Lost.")

    monkeypatch.setattr(BackupCalls, "commit", flaky)
    monkeypatch.setattr(restore, "BATCH_ROWS", 2)
    monkeypatch.setattr(restore, "BATCH_DEFINITIONS", 1)
    for steps in (0, 1, 1, 2, 2, 3, 3, 5, 5, 7, 7, 8):
        assert "run the same command again" in run("restore", "small.db", status=1)
        assert stored(f"SELECT steps_done, steps FROM {UNFINISHED_TABLE}") == f"[[{steps}, 8]]"
    assert "A restore is unfinished" in run("status")
    assert "restore of another backup" in run("restore", "other.db", status=1)
    assert "restore is unfinished" in run("backup", "partial.db", status=1)
    assert "Restored 6 rows" in run("restore", "small.db")
    for query in ("SELECT rowid, * FROM t ORDER BY 1", "SELECT * FROM kv"):
        assert stored(query) == repr(rows_in("small.db", query))
    assert stored(f"PRAGMA table_info({UNFINISHED_TABLE})") == "[]"


@pytest.mark.long
def test_a_large_tables_plain_indexes_come_after_its_rows_even_if_it_is_continued(
    run, empty_db, start_afresh, stored, monkeypatch
):
    for table, columns, rows in (("t", "a", 3), ("few", "a", 2), ("computed", "a, b AS (a)", 3)):
        empty_db.sql(f"CREATE TABLE {table} ({columns})")
        empty_db.sql(f"INSERT INTO {table} VALUES {', '.join(f'({n})' for n in range(rows))}")
        empty_db.sql(f"create  index {table}_plain ON {table} (a)")
    empty_db.sql("CREATE UNIQUE INDEX t_unique ON t (a)")
    run("backup", "indexed.db")
    start_afresh()
    monkeypatch.setattr(restore, "INDEXED_LAST_ROWS", 3)
    commit = BackupCalls.commit

    def answer_lost(self, statements):
        commit(self, statements)
        if "t_plain" in str(statements):
            raise quorlite.OutcomeUnknown("Lost.")

    with monkeypatch.context() as patch:
        patch.setattr(BackupCalls, "commit", answer_lost)
        assert "run the same command again" in run("restore", "indexed.db", status=1)
    assert stored("SELECT count(*) FROM t") == "[[3]]"
    with monkeypatch.context() as patch:
        patch.setattr(restore, "INDEXED_LAST_ROWS", 100)
        assert "unfinished restore" in run("restore", "indexed.db", status=1)
    run("restore", "indexed.db")
    listed = "SELECT name FROM sqlite_master WHERE type = 'index' AND tbl_name <> 'kv'"
    assert stored(listed) == "[['few_plain'], ['computed_plain'], ['t_unique'], ['t_plain']]"
    query = "SELECT sql FROM sqlite_master WHERE name = 't_plain'"
    assert stored(query) == repr(rows_in("indexed.db", query))


def test_two_restores_do_not_take_the_same_step(run, small_backup, empty_db, stored, monkeypatch):
    raise_ids = BackupCalls.raise_ids

    def overtaken(self, *arguments):
        raise_ids(self, *arguments)
        empty_db.sql(f"UPDATE {UNFINISHED_TABLE} SET steps_done = steps_done + 1")

    monkeypatch.setattr(BackupCalls, "raise_ids", overtaken)
    assert "Another run is restoring" in run("restore", "small.db", status=1)
    assert stored("SELECT * FROM kv") == "[]"


def edited(statement):
    return lambda path: rows_in(path, statement)


def with_a_blob_for_a_name(data):
    with closing(connect()) as file:
        file.deserialize("main", data)
        file.execute(
            "PRAGMA writable_schema = ON; UPDATE sqlite_master SET name = CAST(name AS BLOB)"
        )
        return file.serialize("main")


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (rewritten(lambda data: b""), "not a SQLite file"),
        (rewritten(lambda data: b"key,value\n"), "not a SQLite file"),
        (rewritten(lambda data: data[:50]), "damaged or cut short"),
        (rewritten(lambda data: data[:-4096]), "damaged or cut short"),
        (rewritten(lambda data: data[:-512]), "damaged"),
        (rewritten(lambda data: data.replace(b"text 3", b"test 3")), "match its checksum"),
        (rewritten(lambda data: data.replace(b"text 3", b"te\xff  3")), "damaged"),
        (edited("PRAGMA application_id = 0"), "use `quorlite import`"),
        (edited("UPDATE quorlite_backup SET format = 4"), "format 4, and this version"),
        (edited("UPDATE quorlite_backup SET format = 1"), "format 1, and this version"),
        (edited("UPDATE quorlite_backup SET facts = '{}'"), "facts cannot be read"),
        (edited("DELETE FROM quorlite_backup"), "which format"),
        (rewritten(with_a_blob_for_a_name), "malformed database schema"),
        (edited("DROP INDEX i"), "match its checksum"),
        (edited("DROP TABLE t"), "no such table"),
    ],
)
def test_a_bad_file_writes_nothing(run, small_backup, empty_db, spoil, message):
    version = empty_db.sql("SELECT 1").version
    spoil(small_backup)
    assert message in run("restore", "small.db", status=1)
    assert empty_db.sql("SELECT 1").version == version


def test_an_edited_backup_can_be_imported(run, small_backup, stored):
    rows_in(small_backup, "DELETE FROM t WHERE b > 0")
    assert "2 rows into 2 tables" in run("import", "small.db")
    assert stored("SELECT * FROM t") == "[['text 1', 0]]"


@pytest.mark.parametrize(
    "shard_key, replicas, nodes, options, notices",
    [
        (["id"], None, [], "-- why", 0),
        (["it's", "id"], "all", [], """WITH (shard_key = "it's,id", replicas = 'all')""", 0),
        (["a,b"], None, [], "-- why", 1),
        ([], 2, ["n1", "n2"], "WITH (nodes = 'n1,n2', replicas = 2)", 0),
        ([], 2, ["n1", "n2", "n9"], "WITH (nodes = 'n1,n2', replicas = 2)", 1),
        ([], 2, ["n1", "n9"], "WITH (replicas = 2)", 1),
        ([], 5, [], "WITH (replicas = 3)", 1),
    ],
)
def test_placement_is_adapted(shard_key, replicas, nodes, options, notices):
    table = TableFacts("t", ["id"], None, False, 0, shard_key, replicas, nodes)
    sql, said = placed("CREATE TABLE t (id) STRICT -- why", table, ["id"], ["n1", "n2", "n3"])
    assert (sql, len(said)) == (f"CREATE TABLE t (id) STRICT {options}", notices)
