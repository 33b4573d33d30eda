"""What a program wrote for SQLite still applies, and placement is added to it."""

import datetime
import re
from pathlib import Path

import pandas
import polars
import pytest
import sqlalchemy as sa
from orm_models import url_of
from polars.testing import assert_frame_equal
from sqlalchemy.dialects import sqlite
from sqlalchemy.ext.asyncio import create_async_engine

import quorlite


def test_a_program_for_sqlite_gets_the_same_schema_and_answers(engine, make_engine):
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("name", sa.Text, unique=True),
        sa.Column("facts", sa.JSON),
        sa.Column("seen", sa.DateTime),
        sa.Index("named", "seen", sqlite_where=sa.text("name <> ''")),
        sqlite_autoincrement=True,
    )
    upsert = sqlite.insert(table)
    upsert = upsert.on_conflict_do_update(["name"], set_={"facts": upsert.excluded.facts})
    seen = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
    half = sa.func.floor(table.c.facts["n"].as_float() / 2)

    def run(engine):
        with engine.begin() as connection:
            table.create(connection)
            connection.execute(
                upsert, [{"name": "a", "facts": {"n": n}, "seen": seen} for n in (1, 5)]
            )
            rows = connection.execute(sa.select(table, half).where(table.c.name.regexp_match("^a")))
            schema = connection.exec_driver_sql("SELECT sql FROM sqlite_master ORDER BY name")
            return repr(rows.all()), schema.all()

    assert run(engine) == run(make_engine("sqlite://"))


@pytest.mark.parametrize(
    ("given", "reflected"),
    [
        ({}, {}),
        ({"shard_key": ["It's", "line"]}, {"shard_key": "It's,line"}),
        ({"shard_key": "line", "replicas": "all"}, {"shard_key": "line", "replicas": "all"}),
    ],
)
def test_placement_is_written_and_reflected(engine, given, reflected):
    def placement(table):
        return {k.removeprefix("quorlite_"): v for k, v in table.kwargs.items() if "quorlite" in k}

    columns = [sa.Column(name, sa.Integer, primary_key=True) for name in ("id", "It's", "line")]
    options = {f"quorlite_{name}": value for name, value in given.items()}
    table = sa.Table("t", sa.MetaData(), *columns, sqlite_with_rowid=False, **options)
    with engine.connect() as connection:
        for _ in range(2):
            table.create(connection)
            table = sa.Table("t", sa.MetaData(), autoload_with=connection)
            assert placement(table) == reflected
            table.drop(connection)
        with pytest.raises(sa.exc.NoSuchTableError):
            sa.inspect(connection).get_table_options("t")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"quorlite_shards": 2}, sa.exc.ArgumentError),
        ({"quorlite_shard_key": []}, sa.exc.CompileError),
        ({"quorlite_shard_key": "absent"}, sa.exc.OperationalError),
        ({"quorlite_nodes": "n1', replicas = 'all"}, sa.exc.OperationalError),
        ({"quorlite_replicas": 0}, sa.exc.OperationalError),
    ],
)
def test_wrong_placement_is_refused(engine, options, error):
    with pytest.raises(error):
        sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer), **options).create(engine)


@pytest.mark.long
def test_a_table_is_kept_on_some_nodes(make_engine):
    options = {"quorlite_nodes": "n1,n3", "quorlite_replicas": 1}
    with quorlite.local_cluster(nodes=3) as cluster:
        engine = make_engine(url_of(cluster.urls["n2"]))
        sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer), **options).create(engine)
        assert sa.inspect(engine).get_table_options("t") == options


def test_a_model_named_kv_is_refused(engine):
    table = sa.Table("KV", sa.MetaData(), sa.Column("key", sa.Text), sa.Column("value", sa.Text))
    with pytest.raises(sa.exc.DBAPIError, match=r"(?i)kv"):
        table.metadata.create_all(engine)


COLUMNS = {
    "id": [1, 2**62, 3],
    "name": ["a'b", None, "é"],
    "ratio": [0.1, None, -2.5],
    "flag": [True, False, True],
    "at": [datetime.datetime(2020, 1, day, 3, 4, 5, 6) for day in (1, 2, 3)],
}


@pytest.mark.long
@pytest.mark.parametrize("method", [None, "multi"])
def test_pandas(engine, method):
    frame = pandas.DataFrame(COLUMNS)
    for if_exists in ("fail", "replace"):
        assert frame.to_sql("f", engine, if_exists=if_exists, method=method, chunksize=2) == 3
    read = pandas.read_sql_table("f", engine, index_col="index").sort_index()
    pandas.testing.assert_frame_equal(read, frame, check_names=False)
    with pytest.raises(KeyError), engine.begin() as connection:
        frame.head(1).to_sql("f", connection, if_exists="replace")
        raise KeyError
    assert [len(part) for part in pandas.read_sql("f", engine, chunksize=2)] == [2, 1]


@pytest.mark.long
def test_polars(engine, url):
    frame = polars.DataFrame(COLUMNS)
    assert frame.write_database("f", url) == 3
    assert frame.write_database("f", engine, if_table_exists="replace") == 3
    query = sa.select(sa.Table("f", sa.MetaData(), autoload_with=engine)).order_by("at")
    assert_frame_equal(polars.read_database(query, engine), frame)
    assert_frame_equal(polars.read_database(query, create_async_engine(url)), frame)


def test_the_manuals_examples_run(cluster):
    page = (Path(__file__).parents[3] / "docs/sqlalchemy.md").read_text()
    examples = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "127.0.0.1:7401" in examples
    exec(examples.replace("127.0.0.1:7401", cluster.url.removeprefix("http://")), {})
