"""A materialized view stays one through a backup, an export and the shell's .schema."""

import pytest
from stored_files import rows_in

VIEW = """CREATE MATERIALIZED VIEW "by g" (g, n, total) AS -- a comment */
SELECT g, count(*), sum(x) FROM t WHERE g IS NOT 'a
-- b' GROUP BY g"""
ROWS = 'SELECT * FROM "by g" ORDER BY g'


@pytest.fixture
def with_view(empty_db):
    empty_db.sql("CREATE TABLE t (g, x)")
    empty_db.sql("INSERT INTO t VALUES (NULL, 1), ('a', 2), ('a', 0.5)")
    empty_db.sql(VIEW)
    empty_db.sql('CREATE INDEX by_total ON "by g" (total)')
    return empty_db


@pytest.mark.parametrize(("save", "load"), [("backup", "restore"), ("export", "import")])
def test_a_view_is_kept_up_after_a_round_trip(with_view, run, start_afresh, tmp_path, save, load):
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    before = with_view.sql(schema).rows
    run(save, "copy.db")
    assert rows_in(tmp_path / "copy.db", ROWS) == [[None, 1, 1], ["a", 2, 2.5]]
    start_afresh()
    run(load, "copy.db")
    assert with_view.sql(schema).rows == before
    with_view.sql("DELETE FROM t WHERE x = 0.5")
    assert with_view.sql(ROWS).rows == [[None, 1, 1], ["a", 1, 2]]


def test_the_shell_shows_the_statement_after_that_of_its_table(with_view, cli):
    shown = cli.succeeds("shell", stdin=".schema\n")
    assert shown.endswith(f'(g, x);\n{VIEW};\nCREATE INDEX by_total ON "by g" (total);\n')
