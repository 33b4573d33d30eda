"""REGEXP means what Python's `re.search` does, wherever SQL can call a function."""

import re
from random import Random

import pytest

from quorlite.nodes.functions import regexp as module
from quorlite.nodes.functions.regexp import is_linear, regexp
from quorlite.protocol.errors import ConstraintViolation, SqlError, Unsupported
from support import simulated

ATOMS = [
    r"a",
    r"b",
    r"É",
    r".",
    r"\d",
    r"\w",
    r"\W",
    r"\s",
    r"\S",
    r"[^a]",
    r"[a-c\d]",
    r"[\W1]",
    r"[^\W\d]",
    r"\n",
    r"\.",
    r"(a|bc)",
    r"(?i:é)",
    r"(a|$)",
    r"(?:)",
]
MARKS = [r"^", r"$", r"\A", r"\Z", r"\b", r"(?a:\b)", r"(?=a)", r"(?<!b)", r"(.)\1", r"|"]
FLAGS = ["", "", "(?i)", "(?m)", "(?s)", "(?a)", "(?x) "]


def test_patterns_agree_with_pythons():
    random = Random(0)
    texts = ["".join(random.choices("aabcéÉ1٣_ .\n\xa0", k=n % 6)) for n in range(40)]
    linear = 0
    for _ in range(150):
        parts = [a + random.choice(["", "", "*", "+?", "{,2}"]) for a in random.sample(ATOMS, 3)]
        parts.insert(random.randrange(4), random.choice(MARKS))
        pattern = random.choice(FLAGS) + "".join(parts)
        linear += is_linear(pattern)
        for text in texts:
            assert regexp(pattern, text) == bool(re.search(pattern, text)), (pattern, text)
    assert 50 < linear < 125


def test_a_catastrophic_pattern_is_answered_or_stopped(monkeypatch):
    assert regexp(r"^(a+)+$", "a" * 100_000 + "!") == 0
    monkeypatch.setattr(module, "BACKTRACKING_SECONDS", 0.01)
    for pattern, text, message in [
        (r"^(a|aa)+\1(?=b)", "a" * 80, "took over"),
        (r"((a{1000}){1000}){1000}", "a", "too large"),
        (r"[ab]*a[ab]{900}c", "ab" * 1_000_000, "characters at most"),
        ("(" * 5000, "a", "is wrong"),
        ("a{99999999999}", "a", "is wrong"),
        ("[a", "a", "unterminated character set"),
    ]:
        with pytest.raises(SqlError, match=message):
            regexp(pattern, text)


@simulated()
async def test_regexp_in_queries_checks_and_indexes(sim):
    via = sim["n1"]
    values = "SELECT 'abc' REGEXP 'b', regexp('^1', 12), 'a' NOT REGEXP 'a', NULL REGEXP 'a'"
    assert await via.rows(values) == [[1, 1, 0, None]]
    await via.script(
        r"CREATE TABLE t (a CHECK (a REGEXP '^(?!x)'), digits AS (regexp('\d', a)))",
        r"CREATE UNIQUE INDEX numbered ON t (length(a)) WHERE a REGEXP '\d$'",
        "CREATE INDEX by_digits ON t (digits)",
        r"CREATE INDEX mail ON kv (value REGEXP '\w@\w')",
        "INSERT INTO t VALUES ('a1'), ('bb'), ('cc')",
    )
    await via.put("k", "é@b")
    for value in ("x", "b2"):
        with pytest.raises(ConstraintViolation):
            await via.sql("INSERT INTO t VALUES (?)", [value])
    assert await sim["n2"].rows("SELECT a FROM t WHERE digits = 1") == [["a1"]]
    assert await via.rows(r"SELECT key FROM kv WHERE (value REGEXP '\w@\w') = 1") == [["k"]]
    for condition in ("a REGEXP ?", "regexp(?, a)"):
        assert await via.rows(f"SELECT count(*) FROM t WHERE {condition}", [r"(.)\1"]) == [[2]]
        with pytest.raises(SqlError, match="pattern is wrong"):
            await via.sql(f"SELECT count(*) FROM t WHERE {condition}", ["("])
    for definition in (
        r"CREATE INDEX slow ON t (a) WHERE a REGEXP '(.)\1'",
        "CREATE INDEX slow ON t (regexp(a, 'x'))",
        "CREATE INDEX slow ON t (a REGEXP 'x' || a)",
        "ALTER TABLE t ADD slow AS (a REGEXP '(?=a)')",
    ):
        with pytest.raises(Unsupported, match="backtracking"):
            await via.sql(definition)
