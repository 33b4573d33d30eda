"""The runners in bench/, and the comparison that everything here rests on, can all fail."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import sql_cases
import sqllogictest
from click.testing import CliRunner
from twins import Answer, difference, statements_of

SAMPLE = Path(__file__).with_name("sample")
RIGHT = Answer(["a", "b"], [(1, "x"), (1, "x"), (2.5, None)])


def run(runner, *arguments):
    return CliRunner().invoke(runner.main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.long
def test_the_sample_passes_on_real_processes():
    result = run(sqllogictest, SAMPLE, "--strategy", "bloom")
    assert "In all: 4 queries, 5 statements, 0 failed, 0 where SQLite differs" in result.output
    assert "bloom 1," in result.output
    assert result.exit_code == 0


def test_a_wrong_answer_fails_and_a_wrong_file_is_overruled(tmp_path):
    wrong_file = (SAMPLE / "depots.test").read_text().replace("7.250", "7.000")
    (tmp_path / "a.test").write_text(wrong_file, newline="\r\n")
    (tmp_path / "b.test").write_text("\nquery I nosort\nSELECT random()\n----\n0\n")
    result = run(sqllogictest, tmp_path, "--simulator")
    assert "a.test: 4 queries, 5 statements, 0 failed, 1 where SQLite differs" in result.output
    assert "b.test:2: SELECT random()" in result.output
    assert result.exit_code == 1


def test_a_file_of_cases_names_those_that_fail(tmp_path):
    setup = ["CREATE TABLE t (n)", "INSERT INTO t VALUES (1), (2)"]
    queries = {"sum": "SELECT sum(n) FROM t", "luck": "SELECT random()", "typo": "SELECT m FROM t"}
    cases = [{"name": n, "setup": setup, "query": q, "ordered": True} for n, q in queries.items()]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    result = run(sql_cases, tmp_path / "cases.json", "--simulator")
    assert all(part in result.output for part in ("luck: ", "typo: ", "3 cases, 2 failed"))
    assert result.exit_code == 1


@pytest.mark.parametrize(
    "wrong",
    [
        {"rows": [(1.0, "x"), (1, "x"), (2.5, None)]},
        {"rows": [(1, b"x"), (1, "x"), (2.5, None)]},
        {"rows": [(1, "x"), (1, "x"), (2.5000000000000004, None)]},
        {"rows": [(1, "x"), (2.5, None), (2.5, None)]},
        {"rows": RIGHT.rows[1:]},
        {"columns": ["a", "B"]},
        {"changes": 1},
        {"error": ("sql_error", "no")},
    ],
)
def test_every_kind_of_difference_is_seen(wrong):
    assert difference(RIGHT, replace(RIGHT, **wrong), ordered=False)


def test_order_counts_only_where_it_is_asked_for():
    backwards = replace(RIGHT, rows=RIGHT.rows[::-1])
    assert difference(RIGHT, backwards, ordered=True)
    assert not difference(RIGHT, backwards, ordered=False)


def test_a_script_is_split_outside_strings_and_comments():
    script = "SELECT ';'; -- ;\nSELECT /* ; */ 2; SELECT 3"
    assert list(statements_of(script)) == ["SELECT ';';", " -- ;\nSELECT /* ; */ 2;", " SELECT 3;"]
