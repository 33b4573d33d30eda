"""Each kind of function runs where it may, and gives in a cluster what it gives in one SQLite."""

import time
import uuid
from contextlib import closing

import pytest

from quorlite.cli.importer.trial_schema import TrialSchema
from quorlite.cli.transfer.tables import SchemaObject
from quorlite.nodes.sqlite import connect
from quorlite.protocol.errors import ConstraintViolation, SqlError, Unsupported
from support import restore, simulated

EVENTS = (
    "CREATE TABLE events (id INTEGER PRIMARY KEY, kind INT, size REAL, at TEXT)",
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 90) "
    "INSERT INTO events SELECT i, i % 4, nullif(i % 7, 3) / 10.0, "
    "datetime('2023-12-30', i || ' hours') FROM n",
)
IN_TOKYO = "django_datetime_extract('year', at, 'Asia/Tokyo', 'UTC')"
IN_UTC = "django_datetime_extract('year', at, 'UTC', 'UTC')"


@simulated()
async def test_queries_give_what_one_sqlite_gives(sim):
    await sim["n1"].script(*EVENTS)
    with closing(connect()) as one:
        one.execute(";".join(EVENTS))
        for query in (
            "SELECT stddev_samp(size), var_pop(DISTINCT size), count(*) FROM events",
            "SELECT kind, var_samp(size), bit_xor(id), sum(id) FROM events GROUP BY 1 ORDER BY 1",
            "SELECT kind FROM events GROUP BY 1 HAVING stddev_pop(size) > 0.21 ORDER BY 1",
            "SELECT bit_xor(a.kind), var_pop(b.size) FROM events a JOIN events b USING (kind)",
            "SELECT bit_or(id) FROM events LIMIT 1",
            "SELECT (SELECT bit_or(id) FROM events b WHERE b.kind = a.id) FROM events a "
            "ORDER BY id LIMIT 5",
            "SELECT * FROM (SELECT bit_or(id) AS id FROM events) WHERE id = 127",
            f"SELECT {IN_TOKYO}, count(*) FROM events GROUP BY 1 ORDER BY 1",
            f"SELECT {IN_UTC}, max(md5(at)) FROM events GROUP BY 1 ORDER BY 1",
        ):
            assert await sim["n2"].rows(query) == list(map(list, one.execute(query))), query


@simulated()
async def test_only_the_coordinator_reads_the_rules_of_zones(sim):
    via = sim["n1"]
    await via.script(*EVENTS)

    async def rows_read(year, params=None):
        result = await via.sql(f"SELECT id FROM events WHERE {year} = 2024", params)
        return len(result["rows"]), result["stats"]["rows_read"]

    assert await rows_read(IN_UTC) == (43, 43)
    assert await rows_read("django_datetime_extract('year', at, 'UTC+09:00', 'UTC')") == (52, 52)
    assert await rows_read(IN_TOKYO) == (52, 90)
    by_parameter = "django_datetime_extract('year', at, ?, 'UTC')"
    assert await rows_read(by_parameter, ["Asia/Tokyo"]) == (52, 90)


@simulated()
async def test_nothing_stores_what_the_rules_of_zones_give(sim):
    via = sim["n1"]
    await via.script(*EVENTS)
    for value in (IN_TOKYO, "\"DJANGO_DATETIME_CAST_DATE\"(at, kind, 'UTC')", "rand()", "uuidv7()"):
        for definition in (
            f"CREATE INDEX i ON events ({value})",
            f"CREATE INDEX i ON events (id) WHERE {value} > 1",
            f"ALTER TABLE events ADD made AS (1 + {value})",
            f"CREATE TABLE t (at, kind, made AS ({value}) STORED)",
            f"CREATE MATERIALIZED VIEW v AS SELECT {value}, count(*) FROM events GROUP BY 1",
        ):
            with pytest.raises((Unsupported, SqlError), match=r"zones|can change|determinis"):
                await via.sql(definition)
    with pytest.raises(Unsupported, match="aggregate var_pop"):
        await via.sql("CREATE MATERIALIZED VIEW v AS SELECT var_pop(size) FROM events")
    await restore(via, f"CREATE INDEX restored ON events ({IN_TOKYO})")
    [[stored]] = await via.rows("SELECT sql FROM sqlite_master WHERE name = 'restored'")
    assert "quorlite_disabled" in stored


@simulated()
async def test_what_needs_no_rules_can_be_stored(sim):
    via = sim["n1"]
    await via.script(
        *EVENTS,
        f"CREATE INDEX by_year ON events ({IN_UTC})",
        "CREATE UNIQUE INDEX hourly ON events (django_datetime_trunc('hour', at, NULL, NULL))",
        f"CREATE MATERIALIZED VIEW years AS SELECT {IN_UTC}, count(*) FROM events GROUP BY 1",
        f"ALTER TABLE events ADD CHECK ({IN_TOKYO} < 2030)",
        "INSERT INTO events (at) VALUES ('2029-12-31 10:00:00')",
    )
    for taken in ("2029-12-31 10:59:00", "2029-12-31 20:00:00"):
        with pytest.raises(ConstraintViolation):
            await via.sql("INSERT INTO events (at) VALUES (?)", [taken])
    assert await sim["n2"].rows(f"SELECT id FROM events WHERE {IN_UTC} = 2029") == [[91]]
    years = await via.rows("SELECT * FROM years ORDER BY 1")
    assert years == [[2023, 47], [2024, 43], [2029, 1]]


@simulated()
async def test_a_put_is_stored_though_an_index_fails_on_it(sim):
    via = sim["n1"]
    await via.script(
        "CREATE INDEX long ON kv (repeat('a', value ->> 'n'))",
        "CREATE INDEX bytes ON kv (md5(CAST(unhex(value ->> 'hex') AS TEXT)))",
    )
    await sim.settled()
    await via.put("huge", {"n": 2**62, "hex": "ff"})
    await via.put("small", {"n": 2})
    await sim.settled()
    assert await sim["n3"].get("huge") == {"n": 2**62, "hex": "ff"}
    query = "SELECT key FROM kv WHERE repeat('a', value ->> 'n') = 'aa'"
    assert await via.rows(query) == [["small"]]


@simulated()
async def test_each_run_of_a_search_draws_the_same_numbers(sim):
    via = sim["n1"]
    await via.script(*EVENTS, "CREATE INDEX by_at ON events (at)")
    await via.sql("UPDATE events SET at = printf('%.3f', (id - 1) / 90.0)")
    # With new numbers, each run would ask for another range, and miss it.
    query = (
        "SELECT id, uuidv7(), uuidv7() FROM events "
        "WHERE at >= (SELECT printf('%.3f', rand() * 0.9)) ORDER BY at LIMIT 1"
    )
    results = [await via.sql(query) for _ in range(12)]
    assert len({result["rows"][0][0] for result in results}) > 3
    assert max(result["stats"]["rounds"] for result in results) <= 4
    for [[_, first, second]] in (result["rows"] for result in results):
        assert first < second
        assert abs((uuid.UUID(first).int >> 80) / 1000 - time.time()) < 3600
    changed = await via.sql("UPDATE events SET kind = 9 WHERE at >= '0.5' AND rand() < 0.5")
    assert await via.rows("SELECT count(*) FROM events WHERE kind = 9") == [[changed["changes"]]]


@simulated()
async def test_each_run_of_a_write_draws_the_same_numbers(sim):
    via = sim["n1"]
    await via.script(*EVENTS)
    for key in ("abs(random()) % 90", "CAST(rand() * 90 AS INT)"):
        upsert = f"INSERT INTO events (id) VALUES (1 + {key}) ON CONFLICT DO UPDATE SET kind = 9"
        results = [await via.sql(f"{upsert} RETURNING id") for _ in range(8)]
        assert len({result["rows"][0][0] for result in results}) > 1
        # It reads only the row that its number names, from up to three replicas.
        assert max(result["stats"]["rows_read"] for result in results) <= 3


def test_a_file_with_an_index_on_a_zone_is_imported_with_that_disabled():
    with closing(TrialSchema()) as trial:
        trial.add(SchemaObject("table", "events", "events", EVENTS[0]))
        for name, value in (("utc", IN_UTC), ("tokyo", IN_TOKYO)):
            index = SchemaObject(
                "index", name, "events", f"CREATE INDEX {name} ON events ({value})"
            )
            assert ("quorlite_disabled" in trial.add(index)) == (name == "tokyo")
