"""Alembic's commands run with the `env.py` that `alembic init` writes."""

import textwrap

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.config import Config
from alembic.ddl.sqlite import SQLiteImpl
from alembic.migration import MigrationContext
from alembic.operations import Operations
from orm_models import Base, Entry, balances

import quorlite

REBUILD = """
with op.batch_alter_table("account") as batch:
    batch.alter_column("balance", nullable=True)
"""


@pytest.fixture
def upgrade(tmp_path, url, bank):
    with bank.begin() as connection:
        connection.execute(sa.insert(Entry), [{"account_id": 1}, {"account_id": 2}])

    def run(*bodies, template="generic"):
        config = Config(tmp_path / "alembic.ini")
        command.init(config, str(tmp_path / "migrations"), template)
        # With no file, `env.py` leaves this process's logging alone.
        config = Config()
        config.set_main_option("script_location", str(tmp_path / "migrations"))
        config.set_main_option("sqlalchemy.url", url)
        for number, body in enumerate(bodies):
            parent = f"r{number - 1}" if number else None
            (tmp_path / f"migrations/versions/{number}.py").write_text(
                "import sqlalchemy as sa\nfrom alembic import op\n"
                f"revision, down_revision = 'r{number}', {parent!r}\n"
                f"def upgrade():\n{textwrap.indent(body, '    ')}"
            )
        command.upgrade(config, "head")

    return run


def column_of(engine, sql):
    with engine.connect() as connection:
        return connection.exec_driver_sql(sql).scalars().all()


def differences(engine):
    with engine.connect() as connection:
        options = {"compare_server_default": True}
        return compare_metadata(MigrationContext.configure(connection, opts=options), Base.metadata)


def test_autogenerate_finds_nothing_on_a_clean_schema_and_leaves_kv_alone(bank, cluster):
    with quorlite.connect(cluster.url) as db:
        db.put("key", 1)
        db.sql("CREATE INDEX by_value ON kv (value)")
        try:
            assert differences(bank) == []
        finally:
            db.sql("DROP INDEX by_value")
        db.sql("CREATE TABLE extra (id INT)")
    assert [(change, table.name) for change, table in differences(bank)] == [
        ("remove_table", "extra")
    ]


@pytest.mark.parametrize("template", ["generic", "async"])
def test_rebuilding_a_parent_keeps_its_children(bank, upgrade, template):
    upgrade(REBUILD, template=template)
    assert [change[0][0] for change in differences(bank)] == ["modify_nullable"]
    with bank.begin() as connection:
        connection.exec_driver_sql("DELETE FROM account WHERE id = 1")
    assert column_of(bank, "SELECT account_id FROM entry") == [2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("rest", "error"),
    [
        ("raise KeyError", KeyError),
        ("    batch.create_unique_constraint('one', ['balance'])", sa.exc.IntegrityError),
        ("op.execute('INSERT INTO entry VALUES (9, 9)')", sa.exc.IntegrityError),
        ("op.drop_table('account')", sa.exc.DBAPIError),
    ],
)
def test_a_failed_migration_leaves_no_trace(bank, upgrade, rest, error):
    with pytest.raises(error):
        upgrade("pass", REBUILD + rest)
    assert differences(bank) == []
    assert column_of(bank, "SELECT version_num FROM alembic_version") == ["r0"]
    assert (balances(bank), column_of(bank, "SELECT count(*) FROM entry")) == ([10, 10, 10], [2])


@pytest.mark.parametrize("rest", ["", "op.rename_table('code', 'renamed')"])
def test_a_rebuild_that_orphans_a_child_is_refused(bank, upgrade, rest):
    first = """
op.execute("CREATE TABLE code (name TEXT PRIMARY KEY)")
op.execute("CREATE TABLE coded (name TEXT REFERENCES code (name))")
for table in ("code", "coded"):
    op.execute(f"INSERT INTO {table} VALUES ('7b')")
"""
    second = """
with op.batch_alter_table("code") as batch:
    batch.alter_column("name", type_=sa.Integer)
"""
    with pytest.raises(sa.exc.IntegrityError, match="coded has a row with no parent"):
        upgrade(first, second + rest)
    assert column_of(bank, "SELECT name FROM code") == ["7b"]


def test_a_rebuild_keeps_placement_and_references_to_itself(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE part (id INTEGER PRIMARY KEY, site INT, spare INT, whole INT,"
            " FOREIGN KEY (whole) REFERENCES part (id) ON DELETE CASCADE) WITH (shard_key = 'site')"
        )
        connection.exec_driver_sql("INSERT INTO part VALUES (1, 1, 1, NULL), (2, 1, 1, 1)")
        with Operations(MigrationContext.configure(connection)).batch_alter_table("part") as batch:
            batch.alter_column("site", new_column_name="place")
            batch.drop_column("spare")
    assert column_of(engine, "SELECT whole FROM part ORDER BY id") == [None, 1]
    assert sa.inspect(engine).get_table_options("part") == {"quorlite_shard_key": "place"}


def test_autogenerate_writes_a_new_tables_placement(engine):
    metadata = sa.MetaData()
    columns = [sa.Column(name, sa.Integer, primary_key=True) for name in "ab"]
    sa.Table("t", metadata, *columns, quorlite_shard_key=["b"])
    with engine.begin() as connection:
        context = MigrationContext.configure(connection)
        code = render_python_code(produce_migrations(context, metadata).upgrade_ops)
        exec(f"if True:\n    {code}", {"op": Operations(context), "sa": sa})
        assert compare_metadata(context, metadata) == []
    assert sa.inspect(engine).get_table_options("t") == {"quorlite_shard_key": "b"}


@pytest.mark.long
def test_outside_a_transaction_a_parents_rebuild_is_refused(bank, upgrade):
    with pytest.raises(sa.exc.DBAPIError, match="foreign_keys = OFF"):
        upgrade("with op.get_context().autocommit_block():" + textwrap.indent(REBUILD, "    "))
    assert (differences(bank), column_of(bank, "SELECT count(*) FROM entry")) == ([], [2])


def test_sqlite_itself_is_left_alone(engine):
    assert type(MigrationContext.configure(url="sqlite://").impl) is SQLiteImpl
