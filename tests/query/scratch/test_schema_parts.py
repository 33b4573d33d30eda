"""A statement's scratch databases get only the part of the schema that it needs."""

import asyncio
from contextlib import closing

import apsw

from quorlite.query.scratch import database
from quorlite.query.scratch.worker import Worker
from support import simulated, sql

TABLES = 20


@simulated(nodes=1, replicas=1, shards=1)
async def test_statements_at_once_do_not_each_create_every_table(sim, monkeypatch):
    await sim["n1"].atomic(*[sql(f"CREATE TABLE t{n} (a)") for n in range(TABLES)])
    monkeypatch.setattr(database, "DEFINITIONS_AT_ONCE", TABLES)
    created, execute = [], Worker.execute

    def counting(self, text, *arguments, **named):
        created.extend([text] * text.startswith("CREATE TABLE t"))
        return execute(self, text, *arguments, **named)

    monkeypatch.setattr(Worker, "execute", counting)
    await asyncio.gather(*[sim["n1"].sql(f"DELETE FROM t{n}") for n in range(TABLES)])
    assert TABLES <= len(created) <= 5 * TABLES


@simulated(nodes=1, replicas=1, shards=1)
async def test_the_order_of_definitions_does_not_follow_the_order_of_use(sim):
    script = ["CREATE TABLE log (child)", "CREATE TABLE parent (id INTEGER PRIMARY KEY)"]
    for child in "abc":
        script += [
            f"CREATE TABLE {child} (id REFERENCES parent ON DELETE CASCADE)",
            f"CREATE TRIGGER gone_{child} AFTER DELETE ON {child} "
            f"BEGIN INSERT INTO log VALUES ('{child}'); END",
        ]
    script.append("INSERT INTO parent VALUES (1)")
    for child in "bca":
        script += [
            f"INSERT INTO {child} VALUES (1), (NULL)",
            f"DELETE FROM {child} WHERE id ISNULL",
        ]
    script += ["SELECT * FROM c", "DELETE FROM parent", "SELECT * FROM log"]
    script.append("SELECT name FROM sqlite_master")
    with closing(apsw.Connection("")) as sqlite:
        sqlite.pragma("foreign_keys", True)
        for text in script:
            expected = list(map(list, sqlite.execute(text)))
            assert await sim["n1"].rows(text, settings={"foreign_keys": True}) == expected
