import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from orm_models import BALANCES, Account, Entry, balances
from sqlalchemy import Integer, event, func, insert, inspect, select, text, update
from sqlalchemy.exc import CompileError, IntegrityError, OperationalError
from sqlalchemy.orm import (
    DeclarativeBase,
    Session,
    aliased,
    joinedload,
    mapped_column,
    sessionmaker,
)
from sqlalchemy.orm.exc import StaleDataError

from quorlite.sqlalchemy import transactional


def set_balance(engine, account, balance):
    with engine.begin() as connection:
        connection.execute(update(Account).filter_by(id=account).values(balance=balance))


@pytest.mark.parametrize("reads_again", [False, True])
def test_no_update_is_lost_and_a_reader_blocks_nobody(bank, reads_again):
    with Session(bank) as session:
        account = session.get(Account, 1)
        set_balance(bank, 1, 20)
        if reads_again:
            session.scalars(select(Account)).all()
        account.balance += 1
        with pytest.raises(OperationalError, match="database is locked") as raised:
            session.commit()
        assert not raised.value.connection_invalidated
        session.rollback()
        account.balance += 1
        session.commit()
    assert balances(bank) == [21, 10, 10]


def test_a_version_column_guards_an_object_from_an_earlier_transaction(engine):
    class Base(DeclarativeBase):
        pass

    class Page(Base):
        __tablename__ = "page"
        id = mapped_column(Integer, primary_key=True)
        views = mapped_column(Integer)
        version = mapped_column(Integer)
        __mapper_args__ = {"version_id_col": version}  # noqa: RUF012

    Base.metadata.create_all(engine)
    with Session(engine, expire_on_commit=False) as session:
        session.add(page := Page(id=1, views=0))
        session.commit()
        with Session(engine) as other, other.begin():
            other.get(Page, 1).views += 1
        page.views += 1
        with pytest.raises(StaleDataError):
            session.commit()


def test_a_write_that_rests_on_an_absence_is_checked(bank):
    with bank.connect() as first, bank.connect() as second:
        for connection in (first, second):
            assert connection.scalar(select(func.count()).where(Entry.account_id == 1)) == 0
        first.execute(insert(Entry).values(account_id=1))
        first.commit()
        with pytest.raises(OperationalError, match="locked"):
            second.execute(insert(Entry).values(account_id=1))
        with pytest.raises(OperationalError, match="locked"):
            second.commit()


def test_a_change_of_schema_is_rolled_back(engine):
    with engine.connect() as connection:
        connection.execute(text("CREATE TABLE draft (id)"))
        assert inspect(connection).has_table("draft")
    assert inspect(engine).get_table_names() == []


def test_savepoints_and_cascades(bank):
    with Session(bank) as session:
        with session.begin_nested():
            session.add(Account(id=4, entries=[Entry()]))
        session.rollback()
        with pytest.raises(IntegrityError), session.begin_nested():
            session.get(Account, 2).balance = 0
            session.flush()
            session.add(Entry(account_id=99))
        session.add_all([Entry(account_id=1), Entry(account_id=2)])
        session.commit()
        session.delete(session.get(Account, 1))
        session.commit()
        assert session.scalars(select(Entry.account_id)).all() == [2]
    assert balances(bank) == [10, 10]


def test_autocommit_lasts_until_the_connection_is_returned(bank):
    with bank.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(update(Account).values(balance=1))
    with bank.connect() as connection:
        assert connection.get_isolation_level() == "SERIALIZABLE"
        connection.execute(update(Account).values(balance=2))
    assert balances(bank) == [1, 1, 1]


def test_a_refused_commit_leaves_nothing_on_the_pooled_connection(bank):
    with pytest.raises(IntegrityError), bank.begin() as connection:
        connection.execute(text("PRAGMA defer_foreign_keys = ON"))
        connection.execute(insert(Entry).values(account_id=4))
    with bank.begin() as connection:
        connection.execute(insert(Account).values(id=4))
        assert connection.scalars(select(Entry.id)).all() == []


@pytest.mark.parametrize("arguments", [{}, {"isolation_level": None}, {"autocommit": False}])
def test_the_recipes_for_sqlite_work(bank, url, make_engine, arguments):
    engine = make_engine(url, connect_args={"check_same_thread": False, **arguments})

    @event.listens_for(engine, "connect")
    def configure(connection, _):
        for sql in ("PRAGMA foreign_keys=OFF", "PRAGMA journal_mode=WAL", "SELECT 1"):
            connection.execute(sql)

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with engine.connect() as connection:
        connection.execute(update(Account).values(balance=0))
    with engine.begin() as connection:
        connection.execute(insert(Entry).values(account_id=99))
    assert balances(bank) == [10, 10, 10]


def test_begin_and_vacuum_may_follow_a_query_but_not_a_write(bank):
    with bank.connect() as connection:
        connection.execute(BALANCES)
        connection.execute(text("VACUUM"))
        connection.execute(text("BEGIN IMMEDIATE"))
        connection.rollback()
        connection.execute(update(Account).values(balance=0))
        for sql in ("BEGIN", "VACUUM"):
            with pytest.raises(OperationalError, match="within a transaction"):
                connection.execute(text(sql))
        connection.commit()
    assert balances(bank) == [0, 0, 0]


@pytest.mark.parametrize(
    "steps",
    [
        ["OFF", "SELECT * FROM p", "ON"],
        ["OFF", "CREATE TABLE x (a)", "VACUUM", "ON"],
        ["ON", "SELECT * FROM p", "OFF"],
        ["ON", "CREATE TABLE x (a)", "pragma main.FOREIGN_KEYS(0)"],
        ["OFF", "UPDATE p SET id = id", "ON"],
        ["ON", "SELECT * FROM p", "UPDATE p SET id = id", "OFF"],
        ["OFF", "SAVEPOINT a", "ON"],
    ],
)
def test_the_last_setting_of_foreign_keys_outlasts_its_transaction(engine, steps):
    with engine.connect() as connection:
        run = connection.exec_driver_sql
        run("CREATE TABLE p (id INTEGER PRIMARY KEY)")
        run("CREATE TABLE c (p REFERENCES p ON DELETE CASCADE)")
        run("INSERT INTO p VALUES (1)")
        run("INSERT INTO c VALUES (1)")
        connection.commit()
        for step in steps:
            run(f"PRAGMA foreign_keys = {step}" if step in ("ON", "OFF") else step)
        connection.commit()
        run("DELETE FROM p")
        assert run("SELECT count(*) FROM c").scalar() == (0 if steps[-1] == "ON" else 1)


def is_locked(engine, account):
    with Session(engine) as session:
        try:
            session.get(Account, account, with_for_update={"nowait": True})
        except OperationalError as error:
            assert "locked" in str(error)
            return True
    return False


other = aliased(Account)


@pytest.mark.parametrize(
    "query",
    [
        select(Account).filter_by(id=1).with_for_update(),
        select(Account).filter_by(id=1).with_for_update(read=True, key_share=True),
        select(Account).filter_by(id=1).with_for_update(of=Account.balance),
        select(other).filter_by(id=1).with_for_update(of=other, nowait=True),
        select(Account).order_by(Account.id).limit(1).with_for_update(skip_locked=True),
        select(Account)
        .options(joinedload(Account.entries))
        .order_by(Account.id)
        .limit(1)
        .with_for_update(of=Account, skip_locked=True),
    ],
)
def test_for_update_locks_its_row_alone(bank, query):
    with Session(bank) as session:
        assert session.scalars(query).unique().one().id == 1
        assert [is_locked(bank, n) for n in (1, 2, 3)] == [True, False, False]
        session.commit()
        assert not is_locked(bank, 1)


def test_workers_skip_each_others_rows(bank):
    query = select(Account.id).order_by(Account.id).limit(1)
    with bank.connect() as first, bank.connect() as second:
        taken = [each.scalar(query.with_for_update(skip_locked=True)) for each in (first, second)]
        assert taken == [1, 2]
        with pytest.raises(CompileError, match="not both"):
            first.execute(query.with_for_update(skip_locked=True, nowait=True))


@pytest.mark.parametrize("database", ["quorlite", "sqlite"])
def test_transactional_joins_an_open_transaction(bank, make_engine, database):
    engine = bank if database == "quorlite" else make_engine("sqlite://")
    Account.metadata.create_all(engine)

    class Teller:
        @transactional
        def open(self, unit, number):
            return unit.scalar(insert(Account).values(id=number).returning(Account.id))

    assert (Teller().open(engine, 7), Teller().open(sessionmaker(engine), 8)) == (7, 8)
    with Session(engine) as session:
        Teller().open(session, 9)
        assert session.get(Account, 8)
    assert balances(engine).count(0) == 2
    with pytest.raises(TypeError, match="sessionmaker"):
        Teller().open(None, 9)
    with pytest.raises(IntegrityError):
        Teller().open(engine, 7)


def test_transactional_loses_no_update_among_threads(bank):
    together, runs = threading.Barrier(4), []

    @transactional
    def deposit(session):
        account = session.get(Account, 1)
        runs.append(1)
        if len(runs) <= 4:
            together.wait()
        account.balance += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(deposit, [sessionmaker(bank)] * 12))
    assert balances(bank)[0] == 22
    assert len(runs) > 12


def test_a_rerun_locks_as_it_reads(bank):
    locked = []

    @transactional
    def deposit(session):
        account = session.get(Account, 1)
        locked.append(is_locked(bank, 1))
        if len(locked) == 1:
            behind_its_back = threading.Thread(target=set_balance, args=[bank, 1, 20])
            behind_its_back.start()
            behind_its_back.join()
        account.balance += 1

    deposit(sessionmaker(bank))
    assert (locked, balances(bank)[0]) == ([False, True], 21)


def test_a_rerun_takes_any_query(bank):
    queries = [
        "SELECT 1; -- Nothing follows.",
        "SELECT 1 -- Nothing follows.",
        "SELECT count(*) FROM rich",
        "SELECT n FROM tally",
        "SELECT name FROM sqlite_master UNION SELECT name FROM pragma_table_info('entry')",
        "WITH RECURSIVE n(i) AS (VALUES (1) UNION SELECT i + 1 FROM n, entry) SELECT * FROM n",
        "SELECT value FROM account, json_each('[1]') WINDOW w AS ()",
        "SELECT 1 FROM account UNION ALL VALUES (1)",
        "SELECT * FROM account",
    ]
    with bank.begin() as connection:
        connection.exec_driver_sql("CREATE VIEW rich AS SELECT id FROM account WHERE balance > 5")
        connection.exec_driver_sql(
            "CREATE MATERIALIZED VIEW tally AS SELECT account_id, count(*) n FROM entry GROUP BY 1"
        )
    answers = []

    @transactional
    def work(connection):
        answers.append([sorted(connection.exec_driver_sql(sql)) for sql in queries])
        if len(answers) == 1:
            with ThreadPoolExecutor() as pool:
                pool.submit(set_balance, bank, 1, 20).result()
        for view in ("VIEW rich", "MATERIALIZED VIEW tally"):
            connection.exec_driver_sql(f"DROP {view}")

    work(bank)
    assert answers[1] == [*answers[0][:-1], [(1, 20), (2, 10), (3, 10)]]


@pytest.mark.parametrize("highest", [4, 2**63 - 9])
def test_many_objects_go_in_one_statement_and_get_their_own_ids(bank, highest):
    with bank.begin() as connection:
        connection.execute(insert(Account).values(id=highest, balance=-1))
    statements = []
    event.listen(bank, "before_cursor_execute", lambda *given: statements.append(given[2]))
    with Session(bank) as session:
        session.add_all(accounts := [Account(balance=100 + n * 7 % 90) for n in range(90)])
        session.flush()
        assert len(statements) == 1
        stored = session.execute(select(Account.id, Account.balance).where(Account.balance > 99))
        assert sorted(stored) == [(account.id, account.balance) for account in accounts]


def test_work_that_has_committed_something_is_not_rerun(bank):
    runs = []

    @transactional
    def deposit(session):
        runs.append(session.get(Account, 1))
        set_balance(bank, 1, 20)
        runs[-1].balance += 1

    with pytest.raises(OperationalError, match="locked"):
        deposit(sessionmaker(bank))
    assert len(runs) == 1
