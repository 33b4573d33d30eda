"""Triggers do what they do in one SQLite."""

import pytest

ORDERS = (
    "CREATE TABLE totals (customer INTEGER PRIMARY KEY, total INT NOT NULL DEFAULT 0)",
    "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INT, amount INT, note TEXT)",
    "CREATE INDEX by_customer ON orders (customer)",
    "CREATE TABLE log (id INTEGER PRIMARY KEY, what)",
    "INSERT INTO totals VALUES (1, 0), (2, 0), (3, 0)",
    "INSERT INTO orders VALUES (1, 1, 10, 'a'), (2, 1, 20, 'b'), (3, 2, 30, 'c')",
)
WRITES = (
    "INSERT INTO orders (customer, amount) VALUES (1, 5)",
    "INSERT INTO orders (customer, amount) VALUES (2, 6), (3, 7), (2, 8) RETURNING id",
    "INSERT INTO orders (customer, amount) SELECT customer, total + 1 FROM totals",
    "UPDATE orders SET amount = amount + 1 WHERE id = 2",
    "UPDATE orders SET customer = 3 WHERE customer = 1",
    "UPDATE orders SET note = 'all'",
    "REPLACE INTO orders VALUES (3, 1, 40, 'again')",
    "INSERT INTO orders VALUES (2, 2, 1, '') ON CONFLICT DO UPDATE SET amount = amount * 2",
    "DELETE FROM orders WHERE id = 1",
    "DELETE FROM orders WHERE customer = 2",
    "DELETE FROM orders",
)


def on_every_change(timing, body):
    """Return a trigger for each kind of write. In the body, ROW stands for NEW or OLD."""
    return [
        f"CREATE TRIGGER {timing}_{verb} {timing} {verb} ON orders "
        f"BEGIN {body.replace('ROW.', row)}; END"
        for verb, row in (("INSERT", "NEW."), ("UPDATE", "NEW."), ("DELETE", "OLD."))
    ]


def agree(twins, *statements):
    for sql in statements:
        twins.check(sql)
        twins.compare_tables()


@pytest.mark.long
@pytest.mark.parametrize("timing", ["BEFORE", "AFTER"])
@pytest.mark.parametrize(
    "body",
    [
        "INSERT INTO log (what) VALUES (ROW.id);"
        "INSERT INTO log (what) VALUES (last_insert_rowid())",
        "UPDATE totals SET total = (SELECT total(amount) FROM orders WHERE customer = ROW.customer)"
        " WHERE customer = ROW.customer; INSERT INTO log (what) VALUES (changes())",
        "INSERT INTO totals VALUES (ROW.amount, 1) ON CONFLICT DO UPDATE SET total = total + 1",
        "INSERT INTO log (what) SELECT max(id) FROM orders UNION ALL SELECT count(*) FROM log;"
        "DELETE FROM log WHERE id IN (SELECT id FROM log ORDER BY id DESC LIMIT 9 OFFSET 4)",
        # A common table that hides a stored one leaves only whole tables to go by.
        "INSERT INTO log (what) "
        "WITH totals AS (SELECT sum(amount) FROM orders) SELECT * FROM totals",
    ],
)
def test_a_trigger_sees_the_rows_as_they_are_when_it_fires(twins, timing, body):
    twins.script(*ORDERS, *on_every_change(timing, body))
    agree(twins, *WRITES)


def test_triggers_fire_in_the_order_of_sqlite(twins):
    twins.script(*ORDERS)
    for name in "qwertyuiopasdfg":
        event = "UPDATE OF amount" if name in "wia" else "UPDATE"
        twins.script(
            f"CREATE TRIGGER {name} AFTER {event} ON orders WHEN NEW.id < 3 "
            f"BEGIN INSERT INTO log (what) VALUES ('{name}'); END"
        )
    agree(twins, "UPDATE orders SET note = 1 WHERE id = 1", "UPDATE orders SET amount = 1")


@pytest.mark.parametrize("how", ["IGNORE", "ABORT, 'no'", "ROLLBACK, 'no ' || NEW.amount"])
def test_raise(twins, how):
    twins.script(
        *ORDERS,
        "CREATE TRIGGER guard BEFORE INSERT ON orders BEGIN INSERT INTO log (what) VALUES (1);"
        f"SELECT RAISE({how}) FROM orders WHERE customer = NEW.customer "
        "AND amount > NEW.amount; END",
    )
    agree(twins, "INSERT INTO orders VALUES (7, 3, 1, ''), (8, 1, 15, ''), (9, 2, 31, '')")


@pytest.mark.parametrize("recursive", [False, True])
def test_recursion_follows_the_connections_setting(twins, recursive):
    twins.configure(recursive_triggers=recursive)
    twins.script(
        "CREATE TABLE tree (id INTEGER PRIMARY KEY, parent INT)",
        "CREATE INDEX by_parent ON tree (parent)",
        "INSERT INTO tree SELECT value, value / 2 FROM json_each('[1,2,3,4,5,6,7,8,9,12,13]')",
        "CREATE TRIGGER prune AFTER DELETE ON tree "
        "BEGIN DELETE FROM tree WHERE parent = OLD.id; END",
    )
    agree(twins, "DELETE FROM tree WHERE id = 2", "REPLACE INTO tree VALUES (3, 1)")


def test_a_runaway_trigger_meets_a_limit(twins):
    twins.configure(recursive_triggers=True)
    twins.script(
        "CREATE TABLE t (n)",
        "CREATE TRIGGER more AFTER INSERT ON t BEGIN INSERT INTO t VALUES (NEW.n + 1); END",
    )
    assert twins.check("INSERT INTO t VALUES (1)").error[1] == "triggers nested too deep"
    twins.compare_tables()


def test_a_view_is_written_through_its_triggers(twins):
    twins.script(
        *ORDERS,
        "CREATE VIEW v AS SELECT id, amount, total FROM orders JOIN totals USING (customer)",
        "CREATE TRIGGER v_insert INSTEAD OF INSERT ON v "
        "BEGIN INSERT INTO orders (customer, amount) VALUES (3, NEW.amount); END",
        "CREATE TRIGGER v_update INSTEAD OF UPDATE OF amount ON v "
        "BEGIN UPDATE orders SET amount = NEW.amount WHERE id = OLD.id; END",
        "CREATE TRIGGER v_delete INSTEAD OF DELETE ON v "
        "BEGIN DELETE FROM orders WHERE id = OLD.id; END",
        "CREATE TRIGGER nested AFTER INSERT ON log BEGIN UPDATE v SET amount = 0 WHERE id = 3; END",
    )
    agree(
        twins,
        "INSERT INTO v (amount) VALUES (1), (2)",
        "INSERT INTO v (amount) SELECT amount FROM orders WHERE customer = 1",
        "UPDATE v SET amount = (SELECT max(amount) FROM orders) WHERE v.id = 2",
        "UPDATE v SET total = 1",
        "INSERT INTO log (what) VALUES (1)",
        "INSERT INTO log (what) SELECT id FROM v ORDER BY id",
        "DELETE FROM v WHERE amount < 10 RETURNING id",
    )


@pytest.mark.parametrize("option", ["", "WITHOUT ROWID"])
def test_a_table_with_a_virtual_column(twins, option):
    twins.script(
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, a, twice AS (a * 2) UNIQUE, seen) {option}",
        "CREATE TRIGGER look AFTER INSERT ON t "
        "BEGIN UPDATE t SET seen = (SELECT sum(twice) FROM t) WHERE id = NEW.id; END",
    )
    agree(
        twins,
        "INSERT INTO t (id, a) VALUES (1, 1), (2, 2)",
        "REPLACE INTO t (id, a) VALUES (3, 1), (2, 5)",
        "INSERT INTO t (id, a) VALUES (4, 5)",
    )


@pytest.mark.parametrize("write", ["DELETE FROM t WHERE id < 3", "UPDATE t SET a = 0 WHERE id < 3"])
def test_a_write_passes_over_a_row_that_a_trigger_has_given_another_key(twins, write):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a, twice AS (a * 2)) WITHOUT ROWID",
        "INSERT INTO t (id, a) VALUES (1, 1), (2, 2)",
        f"CREATE TRIGGER move AFTER {write.split()[0]} ON t WHEN OLD.id = 1 "
        "BEGIN UPDATE t SET id = 9 WHERE id = 2; END",
    )
    twins.script(write, "SELECT * FROM t")


def test_a_trigger_writes_keys_and_shares_a_tables_name(twins):
    twins.script(
        *ORDERS,
        "CREATE TRIGGER log AFTER UPDATE ON orders BEGIN "
        "REPLACE INTO kv VALUES ('order/' || NEW.id, NEW.amount); END",
    )
    agree(twins, "UPDATE orders SET amount = 1", "INSERT INTO log (what) VALUES (1)")
    twins.script(
        "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE name <> 'kv'", "DROP TRIGGER log"
    )
    agree(twins, "UPDATE orders SET amount = 2")


def test_a_trigger_that_cannot_be_compiled_fails_only_its_own_writes(twins):
    twins.script(
        *ORDERS, "CREATE TRIGGER bad AFTER INSERT ON orders BEGIN SELECT title_sort(1); END"
    )
    agree(twins, WRITES[0], WRITES[3], WRITES[-1])
