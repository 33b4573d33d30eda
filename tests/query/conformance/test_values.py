"""Values, parameters and column names on their way through JSON."""

import json
import math

import pytest

from quorlite.protocol.errors import BadRequest


def answer(twins, sql, params=None):
    return twins.send({"sql": sql, "params": params, "strategy": None})


def test_blobs_text_and_null_stay_apart_and_find_their_own_rows(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v)",
        "INSERT INTO t VALUES (0, x'00ff10'), (1, 'AP8Q'), (2, x''), (3, ''), (4, NULL)",
    )
    values = [value for (value,) in answer(twins, "SELECT v FROM t ORDER BY id")["rows"]]
    assert len(set(map(json.dumps, values))) == 5
    for place, value in enumerate(values):
        assert answer(twins, "SELECT id FROM t WHERE v IS ?", [value])["rows"] == [[place]]


def test_infinities_are_strict_json(twins):
    (row,) = answer(twins, "SELECT 9e999, -9e999, NULL")["rows"]
    assert len({json.dumps(value, allow_nan=False) for value in row}) == 3


def test_values_are_exact_as_keys_and_as_columns(twins):
    twins.script("CREATE TABLE t (k PRIMARY KEY, v UNIQUE, w)")
    numbers = [2**53 + 1, float(2**53), -(2**63), 2**63 - 1, 4.0, 0.1, 5e-324, math.inf, -math.inf]
    for value in [*numbers, "a\0b", "a\0c", "😀", b"\0", b"\0\0"]:
        assert twins.check("INSERT INTO t VALUES (?1, ?1, ?1)", [value]).changes == 1
        for column in "kvw":
            sql = f"SELECT * FROM t WHERE {column} = ?"
            assert twins.check(sql, [value]).rows == [(value,) * 3]
    assert len(twins.query("SELECT * FROM t a JOIN t b ON a.w = b.w")) == 14


def test_named_and_numbered_parameters(twins):
    named = answer(twins, "SELECT :p, :q, :p, ':q ?'", {"p": None, "q": True})
    assert json.dumps(named["rows"]) == '[[null, 1, null, ":q ?"]]'
    assert twins.query("SELECT ?2, ?1", ["a", "b"]) == [("b", "a")]
    assert twins.query("SELECT like(?, ?)", ["a%", "ab"]) == [(1,)]


@pytest.mark.parametrize(
    ("sql", "params"),
    [("SELECT ?, ?", [1]), ("SELECT :a, :b", {"a": 1}), ("SELECT ?", None), ("SELECT ?", [2**63])],
)
def test_a_missing_or_impossible_parameter_is_a_bad_request(twins, sql, params):
    with pytest.raises(BadRequest):
        answer(twins, sql, params)


def test_two_statements_are_refused_and_neither_is_run(twins):
    with pytest.raises(BadRequest):
        answer(twins, "INSERT INTO kv VALUES ('a', '1'); INSERT INTO kv VALUES ('b', '2')")
    assert twins.query("SELECT ';', count(*) /* ; */ FROM kv; -- ; SELECT 2") == [(";", 0)]


def test_column_names_and_errors_are_sqlites(twins):
    twins.script(
        "CREATE TABLE c (id INTEGER PRIMARY KEY)",
        "CREATE TABLE o (Id INT, total)",
        "INSERT INTO c VALUES (1)",
        "INSERT INTO o VALUES (1, 5)",
    )
    sql = "SELECT c.id, c.ID, o.id, c.rowid, Total  +1, count( * ) FROM c JOIN o ON o.id = c.id"
    assert twins.query(sql)
    assert twins.check(sql).columns == ["id", "id", "Id", "id", "Total  +1", "count( * )"]
    for wrong in (
        "SELECT [totl] FROM o",
        "SELECT id FROM c, o",
        "SELECT 1 FORM c d",
        "SELECT f(1)",
    ):
        assert twins.check(wrong).error
