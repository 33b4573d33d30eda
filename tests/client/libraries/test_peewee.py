"""Runs peewee programs beside SQLite, and tests what a cluster adds: locks, reruns and URLs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import peewee
import pwiz
import pytest
from peewee import EXCLUDED, fn
from playhouse import db_url, migrate, reflection

import quorlite
from quorlite.peewee import PooledQuorliteDatabase, QuorliteDatabase


class Author(peewee.Model):
    name = peewee.TextField(unique=True)
    credit = peewee.IntegerField(default=0, null=True)


class Post(peewee.Model):
    author = peewee.ForeignKeyField(Author, backref="posts", on_delete="CASCADE")
    written = peewee.DateTimeField(default=datetime(2024, 2, 29, 13, 5, 9))
    data = peewee.JSONField(null=True)


MODELS = [Author, Post]


def fill(database):
    database.create_tables(MODELS)
    for name in ("ada", "bo"):
        Post.create(author=Author.create(name=name), data={"tags": [name, "all"], "n": len(name)})


@pytest.fixture
def db(url):
    with closing(QuorliteDatabase(url)) as database, database.bind_ctx(MODELS):
        fill(database)
        yield database


def credit_of(name):
    return Author.get(name=name).credit


def in_another_thread(database, function):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(database.connection_context()(function)).result()


def writes(db):
    with db.atomic():
        Author.create(name="kept")
        with pytest.raises(peewee.IntegrityError), db.atomic():
            Author.update(credit=9).execute()
            Author.create(name="ada")
        with db.atomic() as inner:
            Author.delete().execute()
            inner.rollback()
    yield Author.get_or_create(name="bo")[1]
    more = {Author.credit: Author.credit + EXCLUDED.credit}
    upsert = Author.insert_many([("ada", 3), ("cy", 4)], ["name", "credit"])
    yield list(
        upsert.on_conflict(conflict_target=[Author.name], update=more)
        .returning(Author.credit)
        .tuples()
    )
    yield Author.insert(name="bo").on_conflict_ignore().as_rowcount().execute()
    yield list(Author.delete().where(Author.name == "bo").returning(Author.id).tuples().execute())
    yield Post.select().count(), list(Author.select().order_by(Author.name).dicts())


def dates(db):
    parts = ("year", "month", "day", "hour", "minute", "second")
    when = Post.written
    yield Post.select(*(getattr(when, part) for part in parts)).tuples().first()
    yield Post.select(*map(when.truncate, parts), when.to_timestamp()).tuples().first()
    yield Post.select().where(when.month == 2, Post.data.regexp("ad.")).count()


def documents(db):
    yield [post.author.name for post in Post.select().where(Post.data["n"] == 2)]
    yield Post.select().where(Post.data.contains({"tags": ["all"]})).count()
    yield Post.select().where(Post.data["tags"].contains(["bo"]), Post.data.has_key("n")).count()
    yield Post.update(data=Post.data["tags"].append("new")).execute()
    yield [post.data for post in Post.select().order_by(Post.id)]


def joins(db):
    authors = peewee.prefetch(Author.select().order_by(Author.id), Post)
    yield [(author.name, [post.id for post in author.posts]) for author in authors]
    place = fn.rank().over(order_by=[Author.name.desc()])
    ranked = Author.select(Author.name, fn.count(Post.id), place).join(Post).group_by(Author.name)
    yield sorted(ranked.tuples())


def migrations(db):
    migrator = migrate.SchemaMigrator.from_database(db)
    with migrator.migration_context():
        migrate.migrate(
            migrator.add_column("author", "city", peewee.TextField(default="Oslo")),
            migrator.rename_column("author", "credit", "score", legacy=True),
            migrator.add_index("author", ["city", "score"]),
            migrator.drop_column("post", "data"),
            migrator.alter_column_type("author", "score", peewee.FloatField(null=True)),
            migrator.rename_table("post", "entry"),
        )
    for name, model in sorted(reflection.generate_models(db).items()):
        yield db.get_columns(name), db.get_indexes(name), db.get_foreign_keys(name)
        yield list(model.select().order_by(model.id).dicts())


@pytest.mark.parametrize("program", [writes, dates, documents, joins, migrations])
def test_a_program_does_what_it_does_on_sqlite(url, program):
    def outcomes(kind, name):
        pragmas = {"foreign_keys": 1, "journal_mode": "wal", "cache_size": -1000}
        database = kind(name, pragmas=pragmas, regexp_function=True)
        with closing(database), database.bind_ctx(MODELS):
            fill(database)
            return list(program(database))

    assert outcomes(QuorliteDatabase, url) == outcomes(peewee.SqliteDatabase, ":memory:")


def test_rebuilding_a_parent_keeps_its_children_and_their_protection(db):
    migrator = migrate.SqliteMigrator(db)
    migrate.migrate(migrator.alter_column_type("author", "credit", peewee.FloatField()))
    with migrator.migration_context():
        migrate.migrate(migrator.alter_column_type("author", "credit", peewee.IntegerField()))
    for refused in (Author.replace(id=1, name="other").execute, Author.drop_table):
        with pytest.raises(peewee.DatabaseError, match="PRAGMA foreign_keys"):
            refused()
    assert (db.get_tables(), Post.select().count()) == (["author", "post"], 2)


def test_pwiz_writes_models_that_work(db, capsys):
    pwiz.print_models(reflection.Introspector.from_database(db))
    exec(capsys.readouterr().out, names := {"QuorliteDatabase": QuorliteDatabase})
    with closing(names["database"]):
        assert "Kv" not in names
        assert names["Post"].get_by_id(2).author.name == "bo"


def test_for_update_locks(db):
    def first(**options):
        with db.atomic():
            return Author.select().order_by(Author.id).for_update(**options).get().name

    with db.atomic():
        Author.select().where(Author.id == 1).for_update().get()
        assert in_another_thread(db, lambda: first(skip_locked=True, of=Author)) == "bo"
        with pytest.raises(peewee.OperationalError, match="database is locked"):
            in_another_thread(db, lambda: first(nowait=True))
    assert in_another_thread(db, lambda: first(nowait=True)) == "ada"


def test_a_conflict_is_rerun_whole_and_never_after_a_commit(db):
    runs = []

    @db.transactional
    def inner(author):
        author.credit += 1
        author.save()

    @db.transactional
    def outer(commits_early):
        if commits_early:
            Author.update(credit=Author.credit + 1).where(Author.name == "bo").execute()
            db.top_transaction().commit()
        runs.append(author := Author.get(name="ada"))
        if len(runs) == 1:
            in_another_thread(
                db, Author.update(credit=Author.credit + 10).where(Author.id == 1).execute
            )
        inner(author)

    outer(commits_early=False)
    assert (len(runs), credit_of("ada")) == (2, 11)
    runs.clear()
    with pytest.raises(peewee.OperationalError, match="database is locked"):
        outer(commits_early=True)
    assert (len(runs), credit_of("ada"), credit_of("bo")) == (1, 21, 1)
    with pytest.raises(peewee.OperationalError, match="no such table"):
        db.transactional(db.execute_sql)("SELECT * FROM absent")
    with pytest.raises(TypeError, match="plain function"):
        db.transactional(writes)


def test_a_function_of_the_programs_own_fails_only_where_it_is_needed(db):
    db.register_function(lambda part, value: 0, "date_part", 2)
    assert Post.select().count() == 2
    with pytest.raises(peewee.NotSupportedError, match="function date_part"):
        Post.select(Post.written.year).scalar()


def test_every_way_to_name_a_cluster(url, monkeypatch):
    address = url.removeprefix("http://")
    host, port = address.split(":")
    (deferred := QuorliteDatabase(None)).init(f"quorlite://{address}?timeout=2")
    monkeypatch.setenv("QUORLITE_URL", url)
    pools = [
        db_url.connect(f"quorlite+pool://{address}/main?max_connections=1"),
        PooledQuorliteDatabase(f"quorlite+pool://{address}?max_connections=1&tls=false"),
    ]
    for database in (
        *pools,
        deferred,
        db_url.connect(f"quorlite://{address}/main?nodes={address},{address}"),
        QuorliteDatabase("main", host=host, port=int(port)),
        QuorliteDatabase("quorlite://"),
    ):
        with database:
            assert database.execute_sql("SELECT count(*) FROM kv").fetchone() == (0,)
    with deferred:
        assert deferred.pragma("busy_timeout") == 2000
    for pool in pools:
        first = pool.connection()
        with pytest.raises(ValueError, match="maximum connections"):
            in_another_thread(pool, pool.get_tables)
        pool.close()
        assert pool.connection() is first
        pool.close_all()
    for wrong in (f"quorlite://{address}/app", f"quorlite://secret@{address}", "quorlite://:1"):
        with pytest.raises(peewee.ImproperlyConfigured) as caught:
            QuorliteDatabase(wrong).connect()
        assert "secret" not in str(caught.value)
    with pytest.raises(peewee.ProgrammingError, match="not a node's URL"):
        QuorliteDatabase("app.db").connect()


@pytest.mark.long
def test_threads_lose_and_double_nothing_when_their_node_dies():
    with quorlite.local_cluster(nodes=3) as cluster:
        database = PooledQuorliteDatabase(cluster.url)
        victims = ["n1"]

        @database.connection_context()
        @database.transactional
        def earn(number):
            author = Author.get(name="ada")
            author.credit += 1
            author.save()
            if number == 20 and victims:
                cluster.kill(victims.pop())
            Post.create(author=author, data=number)

        with database.bind_ctx(MODELS):
            fill(database)
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(earn, range(60)))
            assert (credit_of("ada"), victims) == (60, [])
            assert sorted(post.data for post in Post.select().where(Post.id > 2)) == [*range(60)]
            database.close_all()
