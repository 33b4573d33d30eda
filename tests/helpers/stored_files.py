"""Data directories and SQLite files, as the tests of backups and upgrades look at them."""

import sqlite3
from contextlib import closing

from quorlite.nodes.directory import DATABASE_FILE


def write_directories(sim, parent, *names):
    """What these simulated nodes have synced, as real data directories."""
    for name in names:
        (parent / name).mkdir(parents=True)
        (parent / name / DATABASE_FILE).write_bytes(sim.disks[name].durable)
    return [parent / name for name in names]


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def rows_in(file, query):
    with closing(sqlite3.connect(file)) as connection, connection:
        return [list(row) for row in connection.execute(query)]
