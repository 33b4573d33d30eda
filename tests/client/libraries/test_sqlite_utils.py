"""Uses sqlite-utils under a cluster's default settings. suites/ runs the library's own tests."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from sqlite_utils import Database

from quorlite import dbapi

TREES = [
    {"id": 1, "kind": "oak", "street": "High", "height": "12"},
    {"id": 2, "kind": "ash", "street": "Low", "height": "7"},
    {"id": 3, "kind": "oak", "street": "Low", "height": None},
]


def contents(db):
    return {t.name: (t.schema, t.indexes, sorted(map(repr, t.rows))) for t in db.tables}


@pytest.mark.long
def test_a_program_leaves_what_it_leaves_in_sqlite(connection):
    def program(db):
        trees = db.table("trees")
        trees.insert_all(TREES, pk="id")
        trees.upsert({"id": 2, "height": "8", "planted": 1990}, pk="id", alter=True)
        trees.convert("street", str.upper, where="id > ?", where_args=[1])
        trees.convert("kind", lambda kind: {"letters": len(kind)}, multi=True)
        trees.extract("kind", table="kinds")
        trees.transform(types={"height": int}, rename={"planted": "year"})
        db.table("kinds").transform(not_null={"kind"})
        yield db.table("kinds").lookup({"kind": "elm"})
        trees.update(1).m2m("birds", {"id": 1, "name": "jay"}, pk="id")
        db.table("streets").insert_all([{"name": "High"}, {"name": "LOW"}], pk="name")
        trees.add_foreign_key("street", "streets", "name")
        db.index_foreign_keys()
        trees.duplicate("saplings")
        db.enable_counts()
        trees.delete(3)
        yield db.cached_counts(), contents(db), db.triggers_dict
        db.analyze()
        yield trees.analyze_column("street")

    with Database(memory=True) as judge:
        assert list(program(Database(connection))) == list(program(judge))


def test_transforming_a_parent_never_costs_its_children(connection):
    db = Database(connection)
    db.executescript("""
        CREATE TABLE parent (id INTEGER PRIMARY KEY, a); INSERT INTO parent VALUES (1, 1);
        CREATE TABLE child (id REFERENCES parent ON DELETE CASCADE); INSERT INTO child VALUES (1);
    """)
    db.table("parent").transform(rename={"a": "b"})
    with pytest.raises(dbapi.DatabaseError, match="PRAGMA foreign_keys"):
        db.table("parent").insert({"id": 1, "b": 2}, replace=True)
    assert db.table("child").count == 1


def test_a_table_called_kv_is_refused(connection):
    with pytest.raises(dbapi.OperationalError, match="taken by the built-in table"):
        Database(connection).table("kv").insert({"key": "a", "value": "1"})


@pytest.mark.long
def test_the_manuals_examples_run(url):
    page = (Path(__file__).parents[3] / "docs/libraries.md").read_text()
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert examples
    exec("\n".join(examples).replace("127.0.0.1:7401", url.removeprefix("http://")), names)
    with closing(names["connection"]), closing(names["db"]):
        assert names["db"].table_exists("account")
