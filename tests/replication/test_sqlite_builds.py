"""A node whose build of SQLite differs from its peers', or from the one that it last ran."""

import asyncio

from msgspec.structs import replace

from quorlite.nodes import background, index_build, layout, sqlite
from quorlite.replication.membership.links import Membership
from support import simulated


@simulated()
async def test_nodes_on_different_builds_refuse_each_other_and_say_so(sim, monkeypatch):
    hello, in_step = Membership._hello, Membership._in_step

    def as_heard(self, greeting):
        apart = "n3" in (self._peers.name, greeting.name)
        return in_step(self, replace(greeting, sqlite="3.99.0") if apart else greeting)

    assert hello(sim.node("n3").membership).sqlite == sqlite.BUILD
    monkeypatch.setattr(Membership, "_in_step", as_heard)
    sim.network.reset("n3")
    await asyncio.sleep(1)
    status = await sim.request("n1", "GET", "/v1/status")
    assert status["summary"].startswith("Degraded")
    assert f"n3 runs SQLite 3.99.0, and n1 {sqlite.BUILD}." in status["problems"][0]
    assert not (await sim.request("n3", "GET", "/v1/status"))["can_commit"]
    assert await sim["n1"].rows("SELECT 1") == [[1]]


@simulated(nodes=1, replicas=1)
async def test_an_expression_index_is_made_again_and_that_resumes(sim, monkeypatch):
    def indexes():
        query = "SELECT name FROM sqlite_master WHERE type = 'index' AND sql LIKE '%_entry(%'"
        return sim.node("n1").database.execute(query).fetchall()

    def loaded():
        build = sim.node("n1").replica.store.layout._build
        return build.loaded if build else 0

    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, email)",
        "CREATE INDEX by_email ON t (lower(email))",
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 200) "
        "INSERT INTO t SELECT i, 'É' || i FROM n",
    )
    await asyncio.sleep(1)
    before = indexes()
    sim.crash("n1")
    connect = sqlite.connect

    def with_another_lower(*arguments, **named):
        connection = connect(*arguments, **named)
        sqlite.define(connection, "lower", lambda text: text and text.lower(), 1, True)
        return connection

    for module in ("nodes.computations", "nodes.orderings", "query.scratch.database"):
        monkeypatch.setattr(f"quorlite.{module}.connect", with_another_lower)
    monkeypatch.setattr("quorlite.nodes.computations._calculators.kept", {})
    monkeypatch.setattr(sqlite, "BUILD", "another")
    monkeypatch.setattr(layout, "INDEX_AT_ONCE_ROWS", 10)
    monkeypatch.setattr(index_build, "LOADED_ROWS", 1)
    monkeypatch.setattr(background, "STEPS_A_SLICE", 1)
    await sim.restart("n1")
    assert before and not indexes()
    await sim.until(lambda: loaded() > 50)
    sim.crash("n1")
    await sim.restart("n1")
    assert 50 <= loaded() < 200
    await sim["n1"].sql("UPDATE t SET email = 'Éa' WHERE lower(email) = 'é7'")
    await sim.until(indexes)
    assert indexes() != before
    assert await sim["n1"].rows("SELECT id FROM t WHERE lower(email) = 'éa'") == [[7]]
    assert sim.node("n1").database.execute("PRAGMA integrity_check").get == "ok"
