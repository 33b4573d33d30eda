"""Foreign keys do what they do in one SQLite that enforces them."""

import pytest
from test_triggers import agree

ACTIONS = ["NO ACTION", "RESTRICT", "CASCADE", "SET NULL", "SET DEFAULT"]


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize(
    ("parent", "key", "index"),
    [
        ("a INTEGER PRIMARY KEY, b DEFAULT 1)", "(x) REFERENCES p", "x"),
        (
            "a INT, b DEFAULT 1, UNIQUE (b, a)) WITH (shard_key = 'b')",
            "(x, y) REFERENCES p (a, b)",
            "id",
        ),
    ],
)
@pytest.mark.long
def test_each_action(twins, action, parent, key, index):
    twins.script(
        f"CREATE TABLE p ({parent}",
        "CREATE TABLE c (id INTEGER PRIMARY KEY, x INT DEFAULT 4, y DEFAULT 1, "
        f"FOREIGN KEY {key} ON DELETE {action} ON UPDATE {action})",
        f"CREATE INDEX i ON c ({index})",
        "INSERT INTO p (a) VALUES (1), (2), (3), (4), (5)",
        "INSERT INTO c (id, x) VALUES (1, 1), (2, 1), (3, 2), (4, NULL), (5, '3')",
    )
    agree(
        twins,
        "INSERT INTO c (id, x) VALUES (6, 9)",
        "UPDATE c SET x = 9 WHERE id = 1",
        "DELETE FROM p WHERE a = 5",
        "UPDATE p SET a = 7 WHERE a = 1",
        "REPLACE INTO p (a) VALUES (2)",
        "DELETE FROM p WHERE a = 3",
        "DELETE FROM p",
    )


@pytest.mark.long
@pytest.mark.parametrize("parent", ["INT", "TEXT", "TEXT COLLATE NOCASE", ""])
@pytest.mark.parametrize("child", ["INT", "TEXT", ""])
def test_values_are_matched_by_the_parents_type_and_collation(twins, parent, child):
    twins.script(
        f"CREATE TABLE p (a {parent} PRIMARY KEY)",
        f"CREATE TABLE c (x {child} REFERENCES p ON DELETE CASCADE)",
        "CREATE INDEX i ON c (x)",
        "INSERT INTO p VALUES (1), ('2'), ('a'), (2.5)",
    )
    for value in ("1", "'1'", "'01'", "1.0", "2", "'2'", "'A'", "'a'", "'2.5'", "x'31'"):
        twins.check(f"INSERT INTO c VALUES ({value})")
    agree(twins, "DELETE FROM p WHERE a IN (1, 'a')", "DELETE FROM p")


def test_a_table_that_refers_to_itself(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, up INT REFERENCES t ON DELETE CASCADE)",
        "CREATE INDEX i ON t (up)",
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 40) "
        "INSERT INTO t SELECT i, nullif(i + 1, 41) FROM n",
    )
    agree(
        twins,
        "INSERT INTO t VALUES (50, 50)",
        "INSERT INTO t VALUES (51, 52)",
        "UPDATE t SET id = 53, up = 53 WHERE id = 50",
        "UPDATE t SET id = 60 WHERE id = 2",
        "DELETE FROM t WHERE id = 30",
    )


def test_a_cascade_does_not_hide_another_violation(twins):
    """SQLite counts violations, and would take one off for a child whose other parent it lacks."""
    twins.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY)",
        "CREATE TABLE other (id INTEGER PRIMARY KEY)",
        "CREATE TABLE goes (p REFERENCES p ON DELETE CASCADE, o REFERENCES other)",
        "CREATE TABLE stays (p REFERENCES p)",
        "INSERT INTO p VALUES (1)",
        "INSERT INTO other VALUES (1)",
        "INSERT INTO goes VALUES (1, 1), (1, 1)",
        "INSERT INTO stays VALUES (1)",
    )
    assert twins.check("DELETE FROM p").error
    twins.compare_tables()


def test_a_cascade_fires_triggers_which_see_the_parent_gone(twins):
    twins.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY)",
        "CREATE TABLE c (id INTEGER PRIMARY KEY, p INT REFERENCES p ON DELETE CASCADE)",
        "CREATE TABLE log (child, parents)",
        "CREATE TRIGGER gone AFTER DELETE ON c "
        "BEGIN INSERT INTO log SELECT OLD.id, count(*) FROM p WHERE id = OLD.p; END",
        "INSERT INTO p VALUES (1), (2), (3)",
        "INSERT INTO c VALUES (1, 1), (2, 1), (3, 2), (4, 3)",
    )
    agree(
        twins,
        "DELETE FROM c WHERE id = 1",
        "DELETE FROM p WHERE id = 1",
        "REPLACE INTO p VALUES (2)",
    )
    agree(twins, "DROP TABLE p")


@pytest.mark.parametrize("many", [3, 250])
def test_a_trigger_may_clear_the_children_away_in_time(twins, many):
    twins.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY)",
        "CREATE TABLE c (id INTEGER PRIMARY KEY, p INT REFERENCES p)",
        "CREATE INDEX i ON c (p)",
        "INSERT INTO p VALUES (1)",
        f"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {many}) "
        "INSERT INTO c SELECT i, 1 FROM n",
        f"CREATE TRIGGER most AFTER DELETE ON p BEGIN DELETE FROM c WHERE id < {many}; END",
    )
    agree(twins, "DELETE FROM p", f"DELETE FROM c WHERE id = {many}", "DELETE FROM p")


def test_orphans_and_broken_keys(twins):
    twins.configure(foreign_keys=False)
    twins.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY, loose)",
        "CREATE TABLE c (id INTEGER PRIMARY KEY, p REFERENCES p, q REFERENCES p, note)",
        "CREATE TABLE lost (a PRIMARY KEY, x REFERENCES nowhere) WITHOUT ROWID",
        "INSERT INTO p VALUES (1, 1)",
        "INSERT INTO c VALUES (1, 1, 7, ''), (2, 8, 9, ''), (3, 1, NULL, '')",
        "INSERT INTO lost VALUES (1, 1), (2, NULL)",
    )
    twins.configure(foreign_keys=True)
    assert len(twins.check("PRAGMA foreign_key_check").rows) == 4
    agree(
        twins,
        "PRAGMA main.foreign_key_check(c)",
        "PRAGMA foreign_key_check = missing",
        "SELECT parent, count(*) FROM pragma_foreign_key_check GROUP BY 1",
        "UPDATE c SET note = 1",
        "UPDATE c SET p = p WHERE id = 2",
        "INSERT INTO lost VALUES (3, NULL)",
        "DROP TABLE p",
        "CREATE TABLE mismatched (x REFERENCES p (loose))",
        "INSERT INTO mismatched VALUES (1)",
        "DELETE FROM p",
        "PRAGMA foreign_key_check",
    )
