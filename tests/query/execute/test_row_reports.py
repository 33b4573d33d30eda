"""The names of the rows that a query shows, and of those that a write overwrites."""

import base64

import pytest

from quorlite.query.execute import row_tracker
from support import simulated, sql

SCHEMA = (
    "CREATE TABLE a (id INTEGER PRIMARY KEY, name TEXT UNIQUE, team INT, bal INT)",
    "CREATE INDEX a_team ON a (team)",
    "INSERT INTO a VALUES (1, 'ann', 1, 100), (2, 'bob', 1, 100), (3, 'cy', 2, 100)",
    "INSERT INTO a VALUES (4, 'di', 2, 7)",
    "CREATE TABLE t (code TEXT PRIMARY KEY COLLATE NOCASE, team INT, v)",
    "INSERT INTO t VALUES ('x', 1, x'00'), ('y', 2, 9e999), ('z', 3, 0)",
    "CREATE TABLE n (u, k, v, PRIMARY KEY (u, k)) WITHOUT ROWID",
    "INSERT INTO n VALUES (1, x'01', 'p'), (1, 2.5, 'q')",
    "CREATE TABLE bare (v) WITH (shard_key = 'v')",
    "INSERT INTO bare VALUES ('same'), ('same')",
    "INSERT INTO kv VALUES ('k', '1'), ('l', '1')",
    "CREATE VIEW people AS SELECT id AS number, name, bal FROM a",
    "CREATE VIEW renamed (who, sum) AS SELECT name, bal FROM people -- end",
    "CREATE VIEW mixed AS SELECT team FROM t UNION ALL SELECT id FROM a WHERE id > 3",
    "CREATE MATERIALIZED VIEW totals AS SELECT team, sum(bal) s FROM a GROUP BY team",
)
ROWS = {
    **{f"a{n}": f"a SET bal = bal WHERE id = {n}" for n in range(1, 5)},
    **{code: f"t SET v = v WHERE code = '{code}'" for code in "xyz"},
    **{v: f"n SET v = v WHERE v = '{v}'" for v in "pq"},
    **{
        f"b{n}": f"bare SET v = v WHERE rowid = (SELECT {f}(rowid) FROM bare)"
        for n, f in [(1, "min"), (2, "max")]
    },
    **{key: f"kv SET value = value WHERE key = '{key}'" for key in "kl"},
}
SHOWN = {
    "SELECT 1": "",
    "SELECT bal FROM a WHERE id = 1": "a1",
    "SELECT bal FROM a WHERE id = 9": "",
    "SELECT bal FROM a WHERE id IN (1, 2) AND name > 'b'": "a2",
    "SELECT bal+1/* why */FROM a WHERE name = 'cy' -- end": "a3",
    "SELECT bal FROM a WHERE team = 2 FOR UPDATE": "a3 a4",
    "SELECT bal FROM a WHERE team = 1 AND name > 'b'": "a2",
    "SELECT bal FROM (SELECT bal FROM a WHERE team = 1 LIMIT 1 FOR UPDATE SKIP LOCKED)": "a1",
    "SELECT * FROM a": "a1 a2 a3 a4",
    "SELECT bal FROM a ORDER BY name DESC LIMIT 1 OFFSET 1": "a3",
    "SELECT bal FROM main.a AS \"the one\" WHERE random() IS NULL OR name = 'bob'": "a2",
    "SELECT bal, sum(bal) OVER () FROM a ORDER BY id LIMIT 1": "a1",
    "SELECT bal, (SELECT count(*) FROM t) FROM a WHERE name LIKE 'a%'": "a1",
    "SELECT bal FROM a WHERE bal = (SELECT min(bal) FROM a)": "a4",
    "SELECT bal FROM a WHERE team IN (SELECT team FROM t WHERE code = 'X')": "a1 a2",
    "SELECT bal, v FROM a JOIN t USING (team) WHERE name LIKE '%y'": "a3 y",
    "SELECT t.v FROM t LEFT JOIN a ON a.team = t.team WHERE t.team = 3": "z",
    "SELECT l.bal - r.bal FROM a l JOIN a r ON r.id = l.id + 3": "a1 a4",
    "SELECT count(*) FROM a": "",
    "SELECT count(*) FROM a WHERE id = 1": "",
    "SELECT sum(bal) FROM a WHERE team = 1": "",
    "SELECT sum(bal) FROM a WHERE id = 1": "a1",
    "SELECT team, sum(bal) FROM a GROUP BY team": "",
    "SELECT DISTINCT team FROM a": "",
    "SELECT EXISTS (SELECT 1 FROM a)": "",
    "SELECT id, min(bal) FROM a": "a4",
    "SELECT DISTINCT a.* FROM a JOIN t USING (team) WHERE code = 'x'": "a1 a2",
    "SELECT a.id, count(*) FROM a JOIN t USING (team) WHERE code = 'y' GROUP BY a.id": "a3 a4",
    "SELECT (SELECT bal FROM a WHERE id = 1), (SELECT bal FROM a WHERE id = 2)": "a1 a2",
    "SELECT number, bal FROM people WHERE name LIKE 'b%'": "a2",
    "SELECT name, bal FROM people WHERE name LIKE 'b%'": "a2",
    "SELECT bal FROM people WHERE number = 2": "a2",
    "SELECT bal * 2 FROM people WHERE name LIKE 'b%'": "a2",
    "SELECT * FROM (SELECT bal FROM a ORDER BY name LIMIT 2) LIMIT 1": "a1",
    "WITH c AS (SELECT bal FROM a WHERE team = 1) SELECT * FROM c": "a1 a2",
    "WITH a AS (SELECT 1 AS bal) SELECT bal FROM a": "",
    "SELECT bal FROM a WHERE id = 1 UNION ALL SELECT v FROM t WHERE code = 'z'": "a1 z",
    "SELECT renamed.sum FROM renamed WHERE who LIKE 'b%'": "a2",
    "SELECT r.sum, v FROM t, renamed r WHERE who LIKE 'b%' AND code = 'x'": "a2 x",
    "SELECT main.people.bal FROM people WHERE number = 4": "a4",
    "SELECT * FROM mixed WHERE team > 2": "a4 z",
    "SELECT *, 1 FROM (SELECT bal FROM a WHERE id = 4) ORDER BY 2": "a4",
    "WITH c (b) AS (SELECT bal FROM a WHERE name > 'b') SELECT c.b FROM c LIMIT 1": "a2",
    "WITH c AS (SELECT bal FROM a WHERE id = 1) SELECT * FROM c UNION ALL SELECT * FROM c": "a1",
    "WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 2) "
    "SELECT bal FROM r JOIN a ON id = n": "a1 a2",
    "SELECT bal FROM a WHERE id = 1 UNION SELECT bal FROM a WHERE id = 4": "a1 a4",
    "SELECT s FROM totals": "",
    "SELECT v FROM t WHERE team < 3": "x y",
    "SELECT v FROM n": "p q",
    "SELECT * FROM n WHERE k = 2.5": "q",
    "SELECT * FROM bare ORDER BY rowid LIMIT 1": "b1",
    "SELECT value FROM kv WHERE key > 'k'": "l",
}


def names_in(report):
    packed = base64.b64decode(report["names"]) if report else b""
    return [packed[start : start + 8] for start in range(0, len(packed), 8)]


async def labels(via):
    """Map each row's name to its label, by asking what a write to it would overwrite."""
    txn, found = await via.begin(), {}
    for label, update in ROWS.items():
        result = await txn.sql(f"UPDATE {update}", report_overwritten_after=0)
        [name] = names_in(result["overwritten"])
        found[name] = label
    await txn.rollback()
    assert len(found) == len(ROWS)
    return found


@pytest.mark.long
@simulated(nodes=5)
async def test_a_query_names_the_rows_behind_its_result_whatever_its_plan(sim):
    via = sim["n1"]
    await via.script(*SCHEMA)
    label_of, wrong = await labels(via), []
    for query, expected in SHOWN.items():
        for strategy in (None, "ship", "repartition") if "JOIN" in query else (None, "index"):
            plain = await via.sql(query, strategy=strategy)
            result = await via.sql(query, strategy=strategy, report_shown=True)
            for member in ("columns", "declared_types", "rows"):
                assert result[member] == plain[member], query
            shown = " ".join(sorted(label_of[name] for name in names_in(result.get("shown"))))
            if shown != expected:
                wrong.append((query, strategy, shown))
    assert wrong == []


@simulated()
async def test_a_write_names_each_newer_row_that_it_replaces_once(sim):
    via = sim["n1"]
    await via.script(*SCHEMA)
    label_of, after = await labels(via), (await via.sql("SELECT 1"))["version"]
    version = (await via.sql("UPDATE a SET bal = 1 WHERE id IN (2, 3)"))["version"]
    for write, expected in {
        "UPDATE a SET bal = 2": "a2 a3",
        "UPDATE a SET bal = 2 WHERE id = 2 AND bal = 100": "",
        "UPDATE a SET id = 9 WHERE id = 2": "a2",
        "DELETE FROM a": "a2 a3",
        "REPLACE INTO a (id, name) VALUES (2, 'cy')": "a2 a3",
        "INSERT INTO a (name) VALUES ('cy') ON CONFLICT DO UPDATE SET bal = 0": "a3",
        "INSERT OR IGNORE INTO a (id) VALUES (2), (5)": "",
    }.items():
        op = sql(write, report_overwritten_after=after)
        txn = await via.begin(op, op)
        first, again = (result.get("overwritten") for result in txn.results)
        assert " ".join(sorted(label_of[name] for name in names_in(first))) == expected, write
        assert again is None
        assert not first or set(first["versions"]) == {version}
        await txn.rollback()


@simulated()
async def test_a_locked_read_has_a_version_between_the_rows_and_their_next_change(sim):
    via = sim["n1"]
    await via.script(*SCHEMA)
    for query in ("SELECT bal FROM a WHERE id = 1", "SELECT bal FROM a WHERE bal > 50"):
        for first in ("SELECT 1", "UPDATE a SET bal = 99 WHERE id = 1"):
            before = (await sim["n2"].sql("UPDATE a SET bal = bal + 1"))["version"]
            txn = await via.begin(sql(first), sql(query, report_shown=True))
            await txn.rollback()
            after = (await sim["n2"].sql("UPDATE a SET bal = bal + 1"))["version"]
            assert before <= txn.results[1]["shown"]["version"] < after


@simulated(result_bytes=3000)
async def test_names_are_bounded_and_never_make_an_answer_too_large(sim, monkeypatch):
    via = sim["n1"]
    await via.sql("CREATE TABLE wide (name TEXT PRIMARY KEY, v)")
    await via.sql(
        "INSERT INTO wide SELECT printf('%05d', value), 0 FROM json_each(?)", [str([*range(400)])]
    )
    result = await via.sql("SELECT v FROM wide", report_shown=True)
    assert result["rows"] == [[0]] * 400
    assert 0 < len(names_in(result["shown"])) < 400
    monkeypatch.setattr(row_tracker, "MOST_NAMED_ROWS", 5)
    assert (
        len(names_in((await via.sql("SELECT v FROM wide LIMIT 9", report_shown=True))["shown"]))
        == 5
    )
