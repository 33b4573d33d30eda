"""A real data directory: the upgrade from format 2, newer formats, and damage to its files."""

import os
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from io import BytesIO
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from spoiling import flip_in, spoil_file, zero_pages_with
from stored_files import contents, rows_in

from quorlite.cli.backup.stopped_node import StoppedNode
from quorlite.nodes import formats, images
from quorlite.nodes.checksums import PAGE_BYTES, Damaged
from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE, DataDirectory, Outdated
from quorlite.nodes.identity import VOTES_IN_DOUBT
from quorlite.nodes.store import Store
from quorlite.nodes.wal import read_log
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import StartupError
from quorlite.protocol.items import Item
from quorlite.protocol.supervisor import Supervisor
from quorlite.server.runtime.disk import FileDisk

RELEASED = Path(__file__).parents[1] / "fixtures" / "storage-2" / "n1"
# An upgrade adds a column to kv.
OF_KV = "SELECT key, shard, version, live, c0, c1, c2 FROM"
KEPT = [
    *(f"SELECT * FROM {name}" for name in ("prepared", "decisions", "log", "timers", "rows_3")),
    *("SELECT * FROM tables WHERE id > 1", f"{OF_KV} rows_1", f"{OF_KV} history_1 ORDER BY rowid"),
]


def rewrite(directory, damaged=True):
    DataDirectory(directory).rewrite(damaged, lambda: True)


def dump(directory):
    return [rows_in(directory / DATABASE_FILE, query) for query in KEPT]


@contextmanager
def running(disk):
    supervisor = Supervisor()
    try:
        yield Database(disk, supervisor)
    finally:
        supervisor.stop(supervisor.failure)


@pytest.fixture
def released(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture
async def killed(tmp_path):
    """A directory as a kill leaves it, with twenty synced commits in its log."""
    with running(FileDisk(tmp_path / "live")) as database:
        for number in range(20):
            database.remember(f"fact {number}", f"value {number:03}")
            await database.synced()
        return shutil.copytree(tmp_path / "live", tmp_path / "killed")


def facts_after_mending(directory):
    with pytest.raises(Damaged):
        DataDirectory(directory).check()
    rewrite(directory)
    DataDirectory(directory).check()
    names = [name for (name,) in rows_in(directory / DATABASE_FILE, "SELECT name FROM facts")]
    return sum(name.startswith("fact ") for name in names), VOTES_IN_DOUBT in names


def test_an_upgrade_keeps_every_record_and_leaves_no_other_file(released):
    before = dump(released)
    assert all(before)
    with pytest.raises(Outdated, match="from storage format 2 to 3"):
        DataDirectory(released).check()
    rewrite(released, damaged=False)
    DataDirectory(released).check()
    assert [path.name for path in released.iterdir()] == [DATABASE_FILE]
    assert dump(released) == before
    assert rows_in(released / DATABASE_FILE, "PRAGMA integrity_check") == [["ok"]]
    assert rows_in(released / DATABASE_FILE, "PRAGMA auto_vacuum") == [[2]]


def test_an_upgrade_without_room_changes_nothing(released, monkeypatch):
    before = contents(released)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(StartupError, match=r"needs 16 MiB free .* has 1\. Nothing was changed"):
        rewrite(released, damaged=False)
    assert contents(released) == before


DYING_REWRITE = """
import os, pathlib, sys
from quorlite.nodes import directory

steps = int(sys.argv[2])

def dying(step):
    def do(*arguments, **named):
        global steps
        if (steps := steps - 1) < 0:
            os._exit(9)
        return step(*arguments, **named)
    return do

directory.sync_path = dying(directory.sync_path)
for name in ("unlink", "rename", "replace", "link"):
    setattr(os, name, dying(getattr(os, name)))
"""


def kill_at_each_step(directory, damaged, verify):
    """The children are forks, which need not import everything again."""
    script = f"""{DYING_REWRITE}
import shutil
for step in range(100):
    copy = pathlib.Path(f"{{sys.argv[1]}}-{{step}}")
    shutil.copytree(sys.argv[1], copy)
    if not os.fork():
        steps = step
        directory.DataDirectory(copy).rewrite({damaged}, lambda: True)
        os._exit(0)
    if not os.wait()[1]:
        sys.exit(step)
"""
    steps = subprocess.run([sys.executable, "-c", script, directory, "0"]).returncode
    assert 8 < steps < 100
    for step in range(steps):
        verify(Path(f"{directory}-{step}"))


@pytest.mark.long
def test_a_kill_at_any_step_of_an_upgrade_leaves_one_whole_format(tmp_path):
    before = dump(shutil.copytree(RELEASED, tmp_path / "n1"))
    found = set()

    def verify(directory):
        found.add(rows_in(directory / DATABASE_FILE, "PRAGMA user_version")[0][0])
        assert dump(directory) == before
        try:
            DataDirectory(directory).check()
        except Outdated:
            rewrite(directory, damaged=False)
        assert dump(directory) == before

    kill_at_each_step(tmp_path / "n1", False, verify)
    assert found == {2, 3}


@pytest.mark.long
def test_a_kill_at_any_step_of_mending_loses_nothing(killed):
    spoil_file(killed / f"{DATABASE_FILE}-wal", flip_in(b"value 003"))

    def verify(directory):
        try:
            DataDirectory(directory).check()
        except Damaged:
            rewrite(directory)
        query = "SELECT count(*) FROM facts WHERE name LIKE 'fact %'"
        assert rows_in(directory / DATABASE_FILE, query) == [[20]]

    kill_at_each_step(killed, True, verify)


def test_text_that_was_damaged_before_the_upgrade_is_a_lost_row(released):
    with closing(sqlite3.connect(released / DATABASE_FILE)) as old, old:
        old.execute("UPDATE rows_1 SET c1 = CAST(x'22ff22' AS TEXT) WHERE c0 = 'exact'")
    rewrite(released, damaged=False)
    assert rows_in(released / DATABASE_FILE, "SELECT kind, key FROM losses") == [["row", b"exact"]]
    assert (released / "damaged-1" / DATABASE_FILE).exists()


@pytest.mark.parametrize("ending", ["connection.close()", "pass"], ids=["stopped", "killed"])
async def test_a_newer_format_is_refused_with_every_file_unchanged(tmp_path, ending):
    disk = FileDisk(tmp_path)
    with running(disk):
        pass
    script = (
        "import os, sqlite3, sys; connection = sqlite3.connect(sys.argv[1]); "
        f"connection.execute('PRAGMA user_version = {formats.CURRENT + 1}'); {ending}; os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / DATABASE_FILE]).returncode == 9
    before = contents(tmp_path)
    assert (tmp_path / f"{DATABASE_FILE}-wal" in before) == (ending == "pass")
    with pytest.raises(StartupError, match=f"format {formats.CURRENT + 1}, .* upgrade Quorlite"):
        disk.open()
    assert contents(tmp_path) == before


@pytest.mark.long
def test_a_changed_byte_of_the_log_never_gives_a_wrong_page(killed):
    def read(content):
        log = read_log(BytesIO(content))
        [(number, page)] = log.pages.items() or [(facts, b"")]
        # The last word of a page in the log is not used.
        whole = page if isinstance(page, bytes) else content[page : page + PAGE_BYTES]
        return number, whole[:-4], log.damaged

    frame, random, facts = 24 + PAGE_BYTES, Random(0), 3
    wal = (killed / f"{DATABASE_FILE}-wal").read_bytes()[: 32 + 2 * frame]
    first, last = (read(wal[: 32 + frames * frame])[1] for frames in (1, 2))
    assert read(wal) == (facts, last, False) != (facts, first, False)
    heads = [*range(60), *range(24 + frame, 60 + frame), *range(len(wal) - 8, len(wal))]
    outcomes = Counter()
    for offset in [*heads, *heads, *random.sample(range(len(wal)), 200)]:
        spoilt = bytearray(wal)
        spoilt[offset] ^= random.choice((1, 128, 255, spoilt[offset] or 7))
        number, page, damaged = read(bytes(spoilt))
        # To stop at an earlier commit is safe, since the count of synced commits then shows it.
        outcome = {last: "whole", first: "cut", b"": "lost"}[page]
        assert number == facts
        assert damaged or outcome != "whole"
        outcomes[outcome] += 1
    assert outcomes["whole"] > 2 * (outcomes["cut"] + outcomes["lost"]) > 0


def test_a_flipped_bit_in_the_log_drops_no_commit(killed):
    spoil_file(killed / f"{DATABASE_FILE}-wal", flip_in(b"value 003"))
    assert facts_after_mending(killed) == (20, False)
    assert (killed / "damaged-1" / f"{DATABASE_FILE}-wal").exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda wal: spoil_file(wal, zero_pages_with(b"value 010")),
        lambda wal: os.truncate(wal, wal.stat().st_size - 1),
        Path.unlink,
    ],
    ids=["zeroed", "cut-short", "deleted"],
)
def test_a_log_that_has_lost_synced_commits_puts_the_votes_in_doubt(killed, spoil):
    spoil(killed / f"{DATABASE_FILE}-wal")
    kept, in_doubt = facts_after_mending(killed)
    assert (kept < 20, in_doubt) == (True, True)


def test_a_torn_end_that_was_never_synced_is_no_damage(killed):
    with (killed / f"{DATABASE_FILE}-wal").open("ab") as wal:
        wal.write(Random(0).randbytes(9000))
    DataDirectory(killed).check()


@pytest.mark.parametrize("offset", [0, 16, 18, 20, 31, 63, 71, 100, PAGE_BYTES - 1])
def test_no_byte_of_the_header_turns_checking_off(killed, offset):
    spoil_file(killed / DATABASE_FILE, lambda file: file.__setitem__(offset, 0))
    assert facts_after_mending(killed) == (20, False)


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: os.truncate(path, 0)])
def test_a_database_that_has_vanished_is_not_taken_for_a_new_one(killed, spoil):
    spoil(killed / DATABASE_FILE)
    assert facts_after_mending(killed) == (0, True)


async def test_a_file_that_is_cut_short_under_its_log_is_not_filled_with_zeros(tmp_path):
    with running(FileDisk(tmp_path / "live")) as database:
        database.remember("large", "x" * 10 * PAGE_BYTES)
        await checkpoint(database)
        database.remember("small", "x")
        await database.synced()
        file = shutil.copytree(tmp_path / "live", tmp_path / "killed") / DATABASE_FILE
    DataDirectory(file.parent).check()
    os.truncate(file, file.stat().st_size - PAGE_BYTES)
    with pytest.raises(Damaged, match=r"cut short|checksum"):
        DataDirectory(file.parent).check()


async def test_pages_that_were_freed_before_they_were_written_are_no_damage(tmp_path):
    disk = FileDisk(tmp_path / "live")
    with running(disk) as database:
        database.execute("CREATE TABLE a (x); CREATE TABLE b (x); DROP TABLE a")
        await database.synced()
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    for stopped in (disk, FileDisk(killed)):
        with running(stopped) as database:
            assert stopped.scrub(0, 1000) is None
            assert database.execute("PRAGMA integrity_check").get == "ok"


async def test_damage_to_the_pointer_map_loses_nothing(tmp_path):
    with running(FileDisk(tmp_path)) as database:
        Store(database)
        database.execute(
            "INSERT INTO rows_1 VALUES (x'00', 0, 5, 1, ?, 'v', 1, 5)", ("x" * 50_000,)
        )
        await database.synced()
    before = dump(tmp_path)
    with (tmp_path / DATABASE_FILE).open("r+b") as file:
        os.pwrite(file.fileno(), bytes(PAGE_BYTES), PAGE_BYTES)
    rewrite(tmp_path)
    assert dump(tmp_path) == before
    assert rows_in(tmp_path / DATABASE_FILE, "SELECT * FROM losses") == []


@pytest.mark.parametrize("end", ["", "-wal"])
async def test_damage_under_a_running_node_reaches_no_reader(tmp_path, end):
    disk, query = FileDisk(tmp_path), "SELECT value FROM facts WHERE name = 'large'"
    with running(disk) as database:
        # Its end is on a page of its own, which as zeros would still be a valid one.
        database.remember("large", "x" * 9000 + "the end")
        await (database.synced() if end else checkpoint(database))
        assert disk.scrub(0, 1000) is None
        spoil_file(tmp_path / f"{DATABASE_FILE}{end}", zero_pages_with(b"the end"))
        with closing(disk.open_reader()) as reader, pytest.raises(Damaged):
            reader.execute(query).fetchall()
        with pytest.raises(Damaged):
            disk.scrub(0, 1000)
    # Nor does a checkpoint give the damaged page a valid checksum.
    with pytest.raises(Damaged), running(disk) as database:
        database.execute(query).fetchall()


async def checkpoint(database):
    await database.synced()
    database.connection.execute("COMMIT; PRAGMA wal_checkpoint(TRUNCATE); BEGIN").fetchall()
    await database.synced()


async def test_a_query_is_never_given_a_page_that_a_checkpoint_has_replaced(tmp_path):
    disk, query = FileDisk(tmp_path), "SELECT value FROM facts WHERE name = 'large'"
    with running(disk) as database, closing(disk.open_reader()) as reader:
        for letter in "abc":
            database.remember("large", letter * 9000)
            await checkpoint(database)
            assert reader.execute(query).fetchall() == database.execute(query).fetchall()


@pytest.mark.parametrize("pages", [1000, 4])
async def test_queries_keep_only_so_many_checked_pages(tmp_path, monkeypatch, pages):
    monkeypatch.setattr(images, "CACHED_PAGES", pages)
    disk, query = FileDisk(tmp_path), "SELECT value FROM facts WHERE name = 'large'"
    with running(disk) as database:
        database.remember("large", "x" * 10 * PAGE_BYTES)
        await checkpoint(database)
        with closing(disk.open_reader()) as reader:
            whole = reader.execute(query).fetchall()
        spoil_file(tmp_path / DATABASE_FILE, zero_pages_with(b"x" * 4000))
        with closing(disk.open_reader()) as reader:
            if pages > 10:
                assert reader.execute(query).fetchall() == whole
            else:
                with pytest.raises(Damaged):
                    reader.execute(query).fetchall()
        # The scrub reads the file itself, whatever is cached.
        with pytest.raises(Damaged):
            disk.scrub(0, 1000)


def test_a_node_loads_neither_sqlite_utils_nor_another_sqlite():
    script = (
        "import sys, quorlite.server.process; "
        "assert not {'sqlite_utils', 'sqlite3'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_stopped_directory_of_format_2_gives_its_old_versions(released):
    query = "SELECT key, shard, version, c1 FROM history_1 WHERE live"
    replaced = rows_in(released / DATABASE_FILE, query)
    assert replaced
    with ExitStack() as cleanup:
        node = StoppedNode(released, cleanup)
        for key, shard, version, value in replaced:
            row = node.read(Item(KV.id, key, shard), version)
            assert (row.version, row.values[1]) == (version, value)
