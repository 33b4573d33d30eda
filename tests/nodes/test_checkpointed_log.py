"""Damage to a write-ahead log whose frames are in the database already."""

import shutil
from random import Random

import pytest
from stored_files import rows_in

from quorlite.nodes.checksums import PAGE_BYTES, Damaged
from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE, DataDirectory
from quorlite.nodes.store import Store
from quorlite.protocol.catalog import KV
from quorlite.protocol.items import Change, Item, Row
from quorlite.protocol.supervisor import Supervisor
from quorlite.server.runtime.disk import FileDisk

KEYS = [f"k{number:04}" for number in range(2000)]


def write(store, key, version, size):
    store.write([Change(Item(KV.id, key.encode(), 0), Row(version, (key, f'"{"." * size}"')))])


@pytest.mark.long
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
async def test_a_zeroed_block_of_a_checkpointed_log_takes_no_old_row(tmp_path, share):
    disk, live = FileDisk(tmp_path / "live"), tmp_path / "live" / DATABASE_FILE
    supervisor = Supervisor()
    database = Database(disk, supervisor)
    store = Store(database)
    for key in KEYS:
        write(store, key, 10, 100)
    store.mark_complete([0], 10)
    await database.synced()
    supervisor.stop()

    supervisor = Supervisor()
    database = Database(disk, supervisor)
    store, size = Store(database), live.stat().st_size
    # Rows grow, until SQLite checkpoints by itself. Its next commit would start the log again.
    for version, key in enumerate(Random(0).sample(KEYS, len(KEYS)), 11):
        write(store, key, version, 900)
        store.flush()
        await database.synced()
        if live.stat().st_size > size:
            break
    killed = shutil.copytree(live.parent, tmp_path / "killed")
    supervisor.stop()

    wal = killed / f"{DATABASE_FILE}-wal"
    with wal.open("r+b") as file:
        file.seek(int(wal.stat().st_size * share) // PAGE_BYTES * PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))
    with pytest.raises(Damaged):
        DataDirectory(killed).check()
    DataDirectory(killed).rewrite(True, lambda: True)

    kept = {key.decode() for (key,) in rows_in(killed / DATABASE_FILE, "SELECT key FROM rows_1")}
    kinds = {kind for (kind,) in rows_in(killed / DATABASE_FILE, "SELECT kind FROM losses")}
    gone = len({*KEYS} - kept)
    assert not gone or "table" in kinds, f"{gone} old rows are gone, and the losses are {kinds}"
