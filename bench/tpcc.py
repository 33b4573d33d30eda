"""A TPC-C-like mix with foreign keys, serializable, statement by statement from a Python driver.

The five kinds of transaction come in TPC-C's shares, with no thinking time, on far smaller tables.
Both sides run the same statements, and retry until they commit. These are not TPC results.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from measures import Figures, Measure, Row, Trial, WrongAnswer
from postgres import Postgres, program
from processes import CpuMeter
from systems import Quorlite, on_fresh

from quorlite import dbapi

CLIENTS = 8
WAREHOUSES, DISTRICTS, CUSTOMERS, ITEMS = range(4), range(10), range(100), range(1000)
WARM_UP_SECONDS = 1
RATE = Row(f"TPC-C-like transactions, {CLIENTS} clients", "/s", at_least=0.4)

SCHEMA = (
    "CREATE TABLE warehouse (w INT PRIMARY KEY, paid INT)",
    """CREATE TABLE district (w INT REFERENCES warehouse, d INT, paid INT, next_order INT,
        PRIMARY KEY (w, d))""",
    """CREATE TABLE customer (w INT, d INT, c INT, balance INT, PRIMARY KEY (w, d, c),
        FOREIGN KEY (w, d) REFERENCES district)""",
    "CREATE TABLE item (i INT PRIMARY KEY, price INT)",
    """CREATE TABLE stock (w INT REFERENCES warehouse, i INT REFERENCES item, quantity INT,
        PRIMARY KEY (w, i))""",
    """CREATE TABLE history (w INT, d INT, c INT, amount INT,
        FOREIGN KEY (w, d, c) REFERENCES customer)""",
    """CREATE TABLE orders (w INT, d INT, o INT, c INT, carrier INT, PRIMARY KEY (w, d, o),
        FOREIGN KEY (w, d, c) REFERENCES customer)""",
    "CREATE INDEX by_customer ON orders (w, d, c, o)",
    """CREATE TABLE new_order (w INT, d INT, o INT, PRIMARY KEY (w, d, o),
        FOREIGN KEY (w, d, o) REFERENCES orders)""",
    """CREATE TABLE line (w INT, d INT, o INT, n INT, i INT, amount INT, PRIMARY KEY (w, d, o, n),
        FOREIGN KEY (w, d, o) REFERENCES orders, FOREIGN KEY (w, i) REFERENCES stock)""",
)
ROWS = {
    "warehouse": [(w, 0) for w in WAREHOUSES],
    "district": [(*key, 0, 1) for key in product(WAREHOUSES, DISTRICTS)],
    "customer": [(*key, 0) for key in product(WAREHOUSES, DISTRICTS, CUSTOMERS)],
    "item": [(i, 1 + i % 100) for i in ITEMS],
    "stock": [(*key, 50) for key in product(WAREHOUSES, ITEMS)],
}
TOTALS = """SELECT (SELECT count(*) FROM orders), (SELECT sum(next_order - 1) FROM district),
    (SELECT count(*) FROM history), (SELECT sum(amount) FROM history),
    (SELECT sum(paid) FROM district), (SELECT sum(paid) FROM warehouse)"""

# This runs a statement with parameters, and gives its rows.
Run = Callable[..., list[Any]]
IN_DISTRICT = "w = ? AND d = ?"


def new_order(run: Run, w: int, d: int, c: int) -> None:
    take = f"UPDATE district SET next_order = next_order + 1 WHERE {IN_DISTRICT}"
    [[o]] = run(f"{take} RETURNING next_order - 1", w, d)
    run(f"SELECT balance FROM customer WHERE {IN_DISTRICT} AND c = ?", w, d, c)
    run("INSERT INTO orders VALUES (?, ?, ?, ?, NULL)", w, d, o, c)
    run("INSERT INTO new_order VALUES (?, ?, ?)", w, d, o)
    for n, i in enumerate(sorted(random.sample(ITEMS, random.randint(5, 15)))):
        [[price]] = run("SELECT price FROM item WHERE i = ?", i)
        run("UPDATE stock SET quantity = (quantity + 86) % 91 WHERE w = ? AND i = ?", w, i)
        run("INSERT INTO line VALUES (?, ?, ?, ?, ?, ?)", w, d, o, n, i, 5 * price)


def payment(run: Run, w: int, d: int, c: int) -> None:
    amount = random.randint(1, 5000)
    run("UPDATE warehouse SET paid = paid + ? WHERE w = ?", amount, w)
    run(f"UPDATE district SET paid = paid + ? WHERE {IN_DISTRICT}", amount, w, d)
    run(f"UPDATE customer SET balance = balance - ? WHERE {IN_DISTRICT} AND c = ?", amount, w, d, c)
    run("INSERT INTO history VALUES (?, ?, ?, ?)", w, d, c, amount)


def order_status(run: Run, w: int, d: int, c: int) -> None:
    latest = f"SELECT o FROM orders WHERE {IN_DISTRICT} AND c = ? ORDER BY o DESC LIMIT 1"
    for [o] in run(latest, w, d, c):
        run(f"SELECT i, amount FROM line WHERE {IN_DISTRICT} AND o = ?", w, d, o)


def delivery(run: Run, w: int, *_: int) -> None:
    order = f"{IN_DISTRICT} AND o = ?"
    for d in DISTRICTS:
        for [o] in run(f"SELECT o FROM new_order WHERE {IN_DISTRICT} ORDER BY o LIMIT 1", w, d):
            run(f"DELETE FROM new_order WHERE {order}", w, d, o)
            [[c]] = run(f"UPDATE orders SET carrier = 1 WHERE {order} RETURNING c", w, d, o)
            [[total]] = run(f"SELECT sum(amount) FROM line WHERE {order}", w, d, o)
            charge = f"UPDATE customer SET balance = balance + ? WHERE {IN_DISTRICT} AND c = ?"
            run(charge, total, w, d, c)


def stock_level(run: Run, w: int, d: int, _: int) -> None:
    [[o]] = run(f"SELECT next_order FROM district WHERE {IN_DISTRICT}", w, d)
    low = "SELECT count(DISTINCT i) FROM line JOIN stock USING (w, i)"
    run(f"{low} WHERE {IN_DISTRICT} AND o >= ? AND quantity < 15", w, d, o - 20)


SHARES = {new_order: 45, payment: 43, order_status: 4, delivery: 4, stock_level: 4}


class Driver(NamedTuple):
    connect: Callable[[int], Any]
    # This gives a statement in the driver's style of parameters.
    spell: Callable[[str], str]
    may_rerun: Callable[[Exception], bool]


def transact(driver: Driver, connection: Any) -> str:
    """Draw a transaction, run it until it commits, and return the name of its kind."""

    def run(sql: str, *values: int) -> list[Any]:
        cursor = connection.execute(driver.spell(sql), values)
        return cursor.fetchall() if cursor.description else []

    [kind] = random.choices(list(SHARES), list(SHARES.values()))
    subject = [random.choice(among) for among in (WAREHOUSES, DISTRICTS, CUSTOMERS)]
    while True:
        try:
            kind(run, *subject)
            connection.commit()
            return kind.__name__
        except Exception as error:
            if not driver.may_rerun(error):
                raise
            connection.rollback()


def create_tables(driver: Driver, connection: Any) -> None:
    for sql in SCHEMA:
        connection.execute(sql)
    for table, rows in ROWS.items():
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})"
        connection.cursor().executemany(driver.spell(insert), rows)
    connection.commit()


def _keep_busy(driver: Driver, number: int, until: float) -> Counter[str]:
    committed: Counter[str] = Counter()
    with closing(driver.connect(number)) as connection:
        while time.perf_counter() < until:
            committed[transact(driver, connection)] += 1
    return committed


def _load(driver: Driver, seconds: float) -> tuple[Counter[str], float]:
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        counts = threads.map(partial(_keep_busy, driver, until=began + seconds), range(CLIENTS))
        return sum(counts, Counter()), time.perf_counter() - began


def _measured(driver: Driver, trial: Trial, pids: Sequence[int] = ()) -> Figures:
    with closing(driver.connect(0)) as connection:
        create_tables(driver, connection)
        warm_up, _ = _load(driver, WARM_UP_SECONDS)
        meter = CpuMeter(pids)
        committed, seconds = _load(driver, trial.seconds)
        if pids:
            trial.cpu_microseconds[RATE] = meter.microseconds_each(committed.total())
        orders, numbered, payments, *sums = connection.execute(TOTALS).fetchone()
    done = warm_up + committed
    if (orders, numbered, payments) != (done["new_order"], orders, done["payment"]):
        raise WrongAnswer(f"{dict(done)} acknowledged, and {orders, numbered, payments} recorded")
    if len(set(sums)) > 1:
        raise WrongAnswer(f"the sums of the payments differ: {sums}")
    return {RATE: committed.total() / seconds}


def dbapi_driver(urls: list[str]) -> Driver:
    return Driver(
        lambda number: dbapi.connect(urls[number % len(urls)], autocommit=False),
        str,
        lambda error: getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY",
    )


def with_dbapi(system: Quorlite, trial: Trial) -> Figures:
    return _measured(dbapi_driver(system.urls), trial, system.pids)


def with_psycopg(postgres: Postgres, trial: Trial) -> Figures:
    # Only this comparison needs it.
    import psycopg

    conflicts = (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected)
    driver = Driver(
        lambda _: psycopg.connect(postgres.address),
        lambda sql: sql.replace("%", "%%").replace("?", "%s"),
        lambda error: isinstance(error, conflicts),
    )
    return _measured(driver, trial)


MEASURES = [
    Measure(
        "tpcc",
        "PostgreSQL",
        [RATE],
        partial(on_fresh, Quorlite, with_dbapi),
        partial(on_fresh, Postgres, with_psycopg),
        [program("postgres")],
    )
]
