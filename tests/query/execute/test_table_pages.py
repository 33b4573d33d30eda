"""Backups and rebuilds page through a table with one function, which must skip no row."""

import pytest

from quorlite.protocol import limits
from quorlite.query.execute import table_pages
from quorlite.query.rebuild import steps
from support import backed_up, simulated

KEPT = [*range(1, 11), *range(41, 51)]


async def table_with_a_deleted_stretch(via, monkeypatch):
    await via.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY)",
        "CREATE MATERIALIZED VIEW v AS SELECT count(*), sum(id) FROM t",
        "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 50) "
        "INSERT INTO t SELECT n FROM s",
        "DELETE FROM t WHERE id BETWEEN 11 AND 40",
    )
    monkeypatch.setattr(limits, "SLICE_ROWS", 4)
    monkeypatch.setattr(table_pages, "ROUNDS_A_PAGE", 2)


@simulated()
async def test_a_backup_goes_on_past_empty_pages(sim, monkeypatch):
    await table_with_a_deleted_stretch(sim["n1"], monkeypatch)
    version = (await sim["n1"].sql("SELECT 1"))["version"]
    pages, cursor = [], ""
    while cursor is not None:
        target = f"/v1/backup/rows?version={version}&table=t&cursor={cursor}"
        page = await sim.request("n2", "GET", target)
        pages.append([row[0] for row in page["rows"]])
        cursor = page["cursor"]
    assert [n for page in pages for n in page] == KEPT
    assert [] in pages


@pytest.mark.parametrize("page_rows", [3, 4])
@simulated()
async def test_a_rebuild_goes_on_past_empty_pages(sim, monkeypatch, page_rows):
    await table_with_a_deleted_stretch(sim["n1"], monkeypatch)
    monkeypatch.setattr(steps, "PAGE_ROWS", page_rows)
    await sim["n1"].sql("REINDEX t")
    assert await sim["n1"].rows("SELECT * FROM v") == [[len(KEPT), sum(KEPT)]]


@simulated()
async def test_a_backup_has_a_row_that_its_own_node_has_silently_lost(sim):
    await sim["n1"].script("CREATE TABLE t (id INTEGER PRIMARY KEY)", "INSERT INTO t VALUES (7)")
    await sim.settled()
    table = sim.node("n1").coordinator.schemas.latest.relations["t"].table.id
    assert sim.count("n1", f"rows_{table}") == 1
    sim.node("n1").database.execute(f"DELETE FROM rows_{table}")
    assert await backed_up(sim["n1"], "t") == [[7]]
