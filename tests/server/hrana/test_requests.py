"""Each kind of request gets the answer that Hrana's specification gives it."""

import math

import pytest
from hrana_client import (
    AUTOCOMMIT,
    CLOSE,
    Failed,
    Stream,
    add,
    balances,
    batch,
    codes,
    execute,
    integer,
    negated,
    ok,
    plain_rows,
    with_accounts,
)

from quorlite.protocol.errors import BadRequest
from support import simulated

one_node = simulated(nodes=1, replicas=1)


@one_node
async def test_values_and_arguments(sim):
    stream = Stream(sim["n1"])
    values = [{"type": "null"}, integer(2**63 - 1), integer(-(2**63))]
    values += [{"type": "float", "value": number} for number in (0.1, 5e-324, 3.0)]
    values += [{"type": "text", "value": 'é\0"],[😀\\'}]
    values += [{"type": "blob", "base64": text} for text in ("", "/w", "AP8", "AP8Q")]
    marks = ", ".join("?" * len(values))
    assert (await stream.ask(execute(f"SELECT {marks}", args=values)))["rows"] == [values]

    odd = [{"type": "blob", "base64": "/w=="}, {"type": "float", "value": 3}]
    result = await stream.ask(execute("SELECT hex(?), typeof(?), -9e999", args=odd))
    assert plain_rows(result) == [["FF", "real", -math.inf]]
    body = b"""{"requests": [{"type": "execute", "stmt":
        {"sql": "SELECT ?", "args": [{"type": "float", "value": 1e999}]}}]}"""
    [answer] = (await sim["n1"].request("POST", "/v2/pipeline", body))["results"]
    assert plain_rows(answer["response"]["result"]) == [[math.inf]]

    named = [{"name": name, "value": integer(n)} for n, name in enumerate(["b", ":a", "$a"])]
    assert plain_rows(await stream.ask(execute("SELECT :a, $a, @b", named_args=named))) == [
        [1, 2, 0]
    ]
    for args in ([], [integer(2**63)], [{"type": "blob", "base64": "*"}], [integer(1)] * 2):
        with pytest.raises(Failed, match="SQLITE_MISUSE"):
            await stream.ask(execute("SELECT ?", args=args))


@one_node
async def test_results_counters_and_settings(sim):
    stream = await with_accounts(sim["n1"])
    insert = f"INSERT INTO accounts VALUES (3, 0), ({2**63 - 1}, 0) RETURNING balance, 1 AS one"
    assert await stream.ask(execute(insert, want_rows=False, unknown="ignored")) == {
        "cols": [{"name": "balance", "decltype": "INT"}, {"name": "one", "decltype": None}],
        "rows": [],
        "affected_row_count": 2,
        "last_insert_rowid": str(2**63 - 1),
    }
    state = "SELECT last_insert_rowid(), changes(), total_changes(), * FROM pragma_query_only"
    assert await stream.run(add(1, 1), "PRAGMA query_only = 1", state) == [[2**63 - 1, 1, 3, 1]]
    with pytest.raises(Failed, match="SQLITE_READONLY"):
        await stream.run(add(1, 1))
    assert await Stream(sim["n1"]).run(state) == [[0, 0, 0, 0]]

    deferring = "PRAGMA defer_foreign_keys"
    assert await stream.run(f"{deferring} = 1", "BEGIN", deferring) == [[1]]
    assert await stream.run("COMMIT", deferring) == [[0]]
    [result] = await Stream(sim["n1"]).pipeline(execute("INSERT INTO accounts VALUES (1, 1)"))
    assert result["error"] == {
        "message": "UNIQUE constraint failed: accounts.id",
        "code": "SQLITE_CONSTRAINT",
        "extended_code": "SQLITE_CONSTRAINT_PRIMARYKEY",
    }


@one_node
async def test_conditions_and_cursors(sim):
    stream, autocommit = Stream(sim["n1"]), {"type": "is_autocommit"}
    failed = [{"type": "error", "step": step} for step in range(3)]
    holding = [ok(0), failed[1], negated(ok(2)), autocommit, {"type": "and", "conds": []}]
    holding += [{"type": "or", "conds": [ok(1), ok(0)]}]
    false = [ok(1), ok(2), failed[0], failed[2], {"type": "or", "conds": []}]
    false += [{"type": "and", "conds": [ok(0), ok(1)]}]
    start = ["VALUES (1), (2)", "wrong", (ok(1), "SELECT 1")]
    steps = [(condition, "SELECT 1") for condition in holding + false]
    result = await stream.ask(batch(*start, *steps, "BEGIN", (autocommit, "SELECT 1")))
    assert codes(result) == ["ok", "SQLITE_ERROR", None, *["ok"] * 6, *[None] * 6, "ok", None]

    assert await stream.cursor(batch(*start)) == [
        {"type": "step_begin", "step": 0, "cols": [{"name": "column1", "decltype": None}]},
        {"type": "row", "row": [integer(1)]},
        {"type": "row", "row": [integer(2)]},
        {"type": "step_end", "affected_row_count": 0, "last_insert_rowid": None},
        {"type": "step_error", "step": 1, "error": result["step_errors"][1]},
    ]
    assert not await stream.is_autocommit()


@one_node
async def test_describe_runs_nothing(sim):
    stream = await with_accounts(sim["n1"])

    async def describe(sql):
        found = await stream.ask({"type": "describe", "sql": sql})
        columns = [(column["name"], column["decltype"]) for column in found["cols"]]
        names = [parameter["name"] for parameter in found["params"]]
        return names, columns, found["is_explain"], found["is_readonly"]

    query = "SELECT balance, ?3 AS x FROM accounts WHERE id = ?"
    columns = [("balance", "INT"), ("x", None)]
    assert await describe(query) == ([None, None, "?3", None], columns, False, True)
    delete = "DELETE FROM accounts WHERE id <> :id RETURNING id"
    assert await describe(delete) == ([":id"], [("id", "INTEGER")], False, False)
    assert await describe(f"EXPLAIN {delete}") == ([":id"], [("plan", None)], True, True)
    assert await describe("PRAGMA user_version") == ([], [("user_version", None)], False, True)
    for sql in ("DROP TABLE accounts", "PRAGMA user_version = 5", "BEGIN IMMEDIATE"):
        assert await describe(sql) == ([], [], False, False)
    assert (await describe("PRAGMA table_info(accounts)"))[1][:2] == [("cid", None), ("name", None)]
    assert (await describe("DELETE FROM sqlite_stat1"))[1] == []
    assert await balances(sim["n1"]) == [100, 100]
    assert await stream.run("PRAGMA user_version") == [[0]]

    await stream.run("BEGIN", "CREATE TABLE notes (id INTEGER PRIMARY KEY AUTOINCREMENT)")
    with pytest.raises(Failed, match="SQLITE_ERROR: no such table: absent"):
        await describe("SELECT * FROM absent")
    assert (await describe("SELECT * FROM notes"))[1] == [("id", "INTEGER")]
    await stream.run("COMMIT")
    assert await describe("UPDATE sqlite_sequence SET seq = 1") == ([], [], False, False)


@one_node
async def test_stored_sql_and_close(sim):
    stream = await with_accounts(sim["n1"])

    def store(sql):
        return {"type": "store_sql", "sql_id": -7, "sql": sql}

    forget, stored = {"type": "close_sql", "sql_id": -7}, {"sql_id": -7}
    await stream.pipeline(forget, store(add(1, 1)), execute(stored), forget, store(add(2, 5)))
    await stream.pipeline({"type": "sequence", **stored}, execute("BEGIN"), execute(stored))
    results = await stream.pipeline(AUTOCOMMIT, CLOSE)
    assert [result["response"] for result in results] == [
        {"type": "get_autocommit", "is_autocommit": False},
        {"type": "close"},
    ]
    assert stream.baton is None
    assert not sim.node("n1").coordinator.transactions.by_token
    assert await balances(sim["n1"]) == [101, 105]


@one_node
async def test_a_request_that_breaks_the_protocol_runs_nothing(sim):
    stream, store = await with_accounts(sim["n1"]), {"type": "store_sql", "sql_id": 1, "sql": ""}
    named = [{"name": "a", "value": integer(1)}]
    for wrong in [
        [{"type": "open_stream"}],
        [execute({})],
        [execute({"sql_id": 1})],
        [store, execute("SELECT 1", sql_id=1)],
        [store, store],
        [CLOSE, AUTOCOMMIT],
        [batch((ok(0), "SELECT 1"))],
        [execute("SELECT ?", args=[{"type": "integer", "value": "1.5"}])],
        [execute("SELECT ?", args=[{"type": "float", "value": None}])],
        [execute("SELECT ?", args=[{"type": "text", "value": "\ud800"}])],
        [execute("SELECT :a", args=[integer(1)], named_args=named)],
    ]:
        with pytest.raises(BadRequest):
            await stream.pipeline(execute(add(1, 1)), *wrong)
    for body in (b"", b"[]", b'{"requests": [{"type": "sequence", "sql": "\xff"}]}'):
        with pytest.raises(BadRequest):
            await sim["n1"].request("POST", "/v2/pipeline", body)
    with pytest.raises(BadRequest, match="Idempotency-Key"):
        await sim["n1"].post("/v2/pipeline", "key", requests=[execute(add(1, 1))])
    assert await balances(sim["n1"]) == [100, 100]

    for sql in ("", "SELECT 1; SELECT 2", "BEGIN; SELECT 1", "BEGIN LATER", "ROLLBACK TO", ";"):
        with pytest.raises(Failed, match=r"SQLITE_MISUSE|SQLITE_ERROR"):
            await stream.run(sql)
    assert await stream.is_autocommit()
