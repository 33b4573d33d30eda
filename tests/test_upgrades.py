"""Real clusters, started on what the release of storage format 2 left when it was killed.

tests/make_release_fixtures.py has the statements that made each state. The tests of one build
share a cluster, so each keeps to its own tables, and the comparison with a backup holds whichever
of them have run.
"""

import time
from typing import NamedTuple

import pytest
from click.testing import CliRunner
from release_fixtures import TABLES_WITH_MISSING_PARTS, unpack

import quorlite
from quorlite.cli.commands.backup import backup, restore
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.query.schema.view_tables import view_sql_in

PATIENCE_SECONDS = 30
NEVER = "'9999-01-01 00:00:00'"


def eventually(attempt):
    """Give its result once that is true. The cluster may be unavailable while it rebuilds."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            if result := attempt():
                return result
            assert time.monotonic() < deadline
        except quorlite.Unavailable:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


class Upgraded(NamedTuple):
    cluster: object
    db: quorlite.Database
    acknowledged: list[int]

    def sql(self, statement):
        [result] = eventually(lambda: [self.db.sql(statement)])
        return result

    def rows(self, query):
        return self.sql(query).rows

    def refuses(self, statement, error, match):
        with pytest.raises(error, match=match):
            self.sql(statement)

    def problems_with(self, name):
        return [problem for problem in self.db.status()["problems"] if name in problem]


@pytest.fixture(scope="class")
def old(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("upgraded")
    acknowledged = unpack(request.cls.build, directory)
    with (
        quorlite.local_cluster(3, directory=directory) as cluster,
        quorlite.connect(cluster.url) as db,
    ):
        yield Upgraded(cluster, db, acknowledged)


def check_acknowledged_writes(upgraded):
    """Each transaction wrote a row with a unique value, and a key."""
    rows = dict(upgraded.rows("SELECT id, note FROM stream"))
    assert len(upgraded.acknowledged) >= 60
    assert set(upgraded.acknowledged) <= set(rows)
    assert rows == {item.value: f"Note {item.value}" for item in upgraded.db.scan("stream/")}
    last = max(rows)
    assert upgraded.rows(f"SELECT id FROM stream WHERE note = 'Note {last}'") == [[last]]


def stored_rows(db):
    """Give every table's rows as text, in which 1, 1.0 and '1' differ."""
    listed = db.sql("SELECT name, sql FROM quorlite_schema WHERE type = 'table'")
    calls = BackupCalls(db)
    return {
        name: sorted(repr(row) for page in calls.pages(listed.version, name) for row in page)
        for name, sql in listed.rows
        if name != "sqlite_sequence" and not view_sql_in(sql)
    }


def check_backup(upgraded, tmp_path, *queries):
    """Restore a backup into a new cluster, which must then hold and answer the same."""
    file, runner = str(tmp_path / "backup.db"), CliRunner(catch_exceptions=False)
    answers = [upgraded.rows(query) for query in queries]
    result = runner.invoke(backup, [file, "--url", upgraded.cluster.url])
    assert result.exit_code == 0, result.output
    with quorlite.local_cluster(1) as cluster, quorlite.connect(cluster.url) as db:
        result = runner.invoke(restore, [file, "--url", cluster.url])
        assert result.exit_code == 0, result.output
        assert stored_rows(db) == stored_rows(upgraded.db)
        names = "SELECT name FROM quorlite_schema WHERE sql NOTNULL ORDER BY name"
        assert db.sql(names).rows == upgraded.rows(names)
        assert [Upgraded(cluster, db, []).rows(query) for query in queries] == answers


@pytest.mark.long
class TestFromSqlite340:
    build = "3.40"

    def test_every_acknowledged_write_is_there(self, old):
        check_acknowledged_writes(old)

    def test_a_backup_restores_whole(self, old, tmp_path):
        check_backup(
            old,
            tmp_path,
            "SELECT * FROM by_price ORDER BY 1",
            "SELECT * FROM offers ORDER BY id",
            "SELECT id FROM s WHERE tok = 'b' ORDER BY id",
        )

    def test_automatic_ids_start_above_the_rows_even_one_deleted_since(self, old):
        [[highest]] = old.rows("SELECT max(id) FROM stream")
        with old.db.transaction() as txn:
            txn.sql(f"DELETE FROM stream WHERE id = {highest}")
            assert txn.sql("INSERT INTO stream (note) VALUES ('new')").last_insert_id == highest + 1
            txn.rollback()

    def test_its_tables_come_to_be_searched_by_their_indexes(self, old):
        for condition in ("id > 3", "note > 'Note 5'"):
            query = f"SELECT id FROM stream WHERE {condition} ORDER BY {condition.split()[0]}"
            eventually(lambda query=query: old.sql(query).stats["strategies"] == ["index"])
            assert old.rows(query) == old.db.sql(query, strategy="ship").rows != []

    def test_a_unique_index_and_a_view_follow_the_new_rounding(self, old):
        assert old.rows("SELECT id FROM prices WHERE round(price, 2) = 2.67") == [[1]]
        assert old.rows("SELECT id FROM prices WHERE round(price, 2) = 2.68") == []
        assert old.rows("SELECT * FROM by_price ORDER BY 1") == [[2.67, 1], [5.0, 1]]
        old.refuses("INSERT INTO prices VALUES (3, 2.675)", quorlite.ConstraintViolation, "UNIQUE")
        old.sql("INSERT INTO prices VALUES (4, 2.68)")
        assert old.sql("DELETE FROM prices WHERE id = 1").changes == 1
        assert old.rows("SELECT * FROM by_price ORDER BY 1") == [[2.68, 1], [5.0, 1]]

    def test_rows_that_now_collide_are_kept_named_and_deletable(self, old):
        colliding = "SELECT * FROM offers WHERE round(price, 2) = 2.67 ORDER BY id"
        assert old.rows(colliding) == [[1, 2.675, 2.67, 2.67], [2, 2.67, 2.67, 2.67]]
        eventually(lambda: any("2.67" in problem for problem in old.problems_with("offers")))
        again = "INSERT INTO offers VALUES (4, 2.671)"
        old.refuses(again, quorlite.ConstraintViolation, "UNIQUE")
        assert old.sql("DELETE FROM offers WHERE id = 1").changes == 1
        old.refuses(again, quorlite.ConstraintViolation, "UNIQUE")
        eventually(lambda: not old.problems_with("offers"))
        assert old.sql("DELETE FROM offers WHERE id = 2").changes == 1
        old.sql(again)

    def test_rows_whose_check_has_expired_still_count(self, old):
        assert old.rows("SELECT id, tok FROM s ORDER BY id") == [
            [1, "a"],
            [2, "b"],
            [3, "c"],
            [4, "b"],
        ]
        for values, column in [("1, 'new'", "id"), ("9, 'a'", "tok"), ("9, 'b'", "tok")]:
            insert = f"INSERT INTO s VALUES ({values}, {NEVER})"
            old.refuses(insert, quorlite.ConstraintViolation, f"UNIQUE .* s.{column}")
        assert old.rows("SELECT id FROM s WHERE tok = 'b' ORDER BY id") == [[2], [4]]
        old.sql("CREATE TABLE copied (id, tok, expires)")
        assert old.sql("INSERT INTO copied SELECT * FROM s").changes == 4
        assert old.sql(f"UPDATE s SET expires = {NEVER} WHERE id = 1").changes == 1
        assert old.sql("DELETE FROM s WHERE expires < CURRENT_TIMESTAMP").changes == 2
        assert old.rows("SELECT id FROM s WHERE tok = 'b'") == [[4]]

    def test_rows_that_share_an_integer_primary_key(self, old):
        owners = "SELECT id, owner FROM owned ORDER BY owner"
        assert old.rows(owners) == [[1, "ann"], [1, "bob"]]
        eventually(lambda: old.problems_with("owned"))
        assert old.sql("DELETE FROM owned WHERE owner = 'bob'").changes == 1
        assert old.rows(owners) == old.rows("SELECT id, owner FROM owned WHERE id = 1")
        assert old.rows(owners) == [[1, "ann"]]
        insert = f"INSERT INTO owned VALUES (1, 'cy', {NEVER})"
        old.refuses(insert, quorlite.ConstraintViolation, "UNIQUE")

    def test_a_row_on_which_a_generated_column_fails_can_be_mended(self, old):
        assert old.rows("SELECT j FROM documents WHERE id > 1") == [["oops"], ["oops"]]
        assert old.sql("""UPDATE documents SET j = '{"a":2}' WHERE id = 2""").changes == 1
        assert old.sql("DELETE FROM documents WHERE id = 3").changes == 1
        assert old.rows("SELECT id, a FROM documents ORDER BY id") == [[1, 1], [2, 2]]

    def test_a_row_that_breaks_a_strict_type_can_be_mended(self, old):
        assert old.rows("SELECT * FROM typed") == [[1, "one", ""]]
        assert old.sql("UPDATE typed SET k = x'00'").changes == 1
        assert old.rows("SELECT * FROM typed") == [[1, "one", b"\0"]]


@pytest.mark.long
class TestFromSqlite340And346:
    build = "mixed"

    def test_every_acknowledged_write_is_there(self, old):
        check_acknowledged_writes(old)

    @pytest.mark.long
    def test_a_backup_restores_whole(self, old, tmp_path):
        check_backup(old, tmp_path, "SELECT * FROM by_price ORDER BY 1")

    def test_every_node_has_the_newer_function(self, old):
        for url in old.cluster.urls.values():
            with quorlite.connect(url) as db:
                node = old._replace(db=db)
                assert node.rows("SELECT * FROM notes") == [[1, "short"]]
                insert = "INSERT INTO notes VALUES (2, zeroblob(1000))"
                node.refuses(insert, quorlite.ConstraintViolation, "CHECK")

    def test_the_duplicate_that_was_let_in_is_found_by_every_node(self, old):
        for url in old.cluster.urls.values():
            with quorlite.connect(url) as db:
                found = "SELECT id FROM prices WHERE round(price, 2) = {} ORDER BY id"
                assert old._replace(db=db).rows(found.format(2.67)) == [[1], [3]]
                assert old._replace(db=db).rows(found.format(2.68)) == []
        assert old.rows("SELECT * FROM by_price ORDER BY 1") == [[2.67, 2], [5.0, 1]]
        eventually(lambda: any("2.67" in problem for problem in old.problems_with("prices")))
        assert old.sql("DELETE FROM prices WHERE price = 2.675").changes == 2
        assert old.rows("SELECT * FROM by_price") == [[5.0, 1]]


class TestFromSqlite353:
    build = "3.53"

    def test_every_acknowledged_write_is_there(self, old):
        check_acknowledged_writes(old)

    @pytest.mark.long
    def test_a_backup_restores_whole(self, old, tmp_path):
        check_backup(old, tmp_path, "SELECT * FROM required ORDER BY id")

    @pytest.mark.parametrize(
        ("table", "column", "rows", "broken"),
        [
            ("required", "v", [[1, "one"], [2, None]], "NULL"),
            ("checked", "n", [[1, 1], [2, -2]], "-3"),
        ],
    )
    def test_a_row_that_breaks_a_later_constraint_is_there(self, old, table, column, rows, broken):
        assert old.rows(f"SELECT * FROM {table} ORDER BY id") == rows
        assert old.rows(f"SELECT * FROM {table} WHERE id = 2") == rows[1:]
        for values in (f"3, {broken}", "2, 5"):
            insert = f"INSERT INTO {table} VALUES ({values})"
            old.refuses(insert, quorlite.ConstraintViolation, "constraint failed")
        assert old.sql(f"UPDATE {table} SET {column} = 5 WHERE id = 2").changes == 1


@pytest.mark.long
class TestFromIcu:
    build = "icu"

    def test_every_acknowledged_write_is_there(self, old):
        check_acknowledged_writes(old)

    def test_a_backup_restores_whole(self, old, tmp_path):
        queries = [f"SELECT id, name FROM {t} ORDER BY id" for t in TABLES_WITH_MISSING_PARTS]
        check_backup(old, tmp_path, *queries)

    def test_an_index_on_lower_finds_its_row_and_outlasts_an_update(self, old):
        lookup = "SELECT visits FROM users WHERE lower(email) = lower('Émile@x.fr')"
        assert old.rows(lookup) == [[0]]
        assert old.sql("UPDATE users SET visits = 1 WHERE id = 1").changes == 1
        assert old.rows(lookup) == [[1]]
        old.sql("REINDEX")
        assert old.rows(lookup) == [[1]]
        assert old.sql("DELETE FROM users WHERE id = 1").changes == 1
        assert old.rows(lookup) == []
        assert all(node["up"] for node in old.db.status()["nodes"])

    @pytest.mark.parametrize("table", TABLES_WITH_MISSING_PARTS)
    def test_rows_stay_readable_beside_what_is_disabled(self, old, table):
        rows = old.rows(f"SELECT id, name FROM {table} ORDER BY id")
        assert rows == [[1, "Ann Lee"], [2, "Bo Ek"]]

    @pytest.mark.parametrize(
        "statement",
        [
            "SELECT * FROM slugs",
            "SELECT * FROM by_name",
            "SELECT tag FROM with_generated",
            "SELECT id FROM with_collation ORDER BY name",
            "INSERT INTO with_default (id, name) VALUES (3, 'Cy')",
            "INSERT INTO uniquely_indexed VALUES (3, 'Ann-Lee')",
        ],
    )
    def test_what_needs_a_missing_function_or_collation_fails(self, old, statement):
        old.refuses(statement, quorlite.SqlError, "function|collation")

    def test_a_check_with_regexp_is_enforced(self, old):
        old.refuses(
            "INSERT INTO with_check VALUES (3, 'cy')", quorlite.ConstraintViolation, "CHECK"
        )
