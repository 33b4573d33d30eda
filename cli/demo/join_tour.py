"""Runs the demo's last step: a join across nodes, its plan, and the bytes that the plan saves."""

from collections.abc import Mapping

import click

import quorlite
from quorlite.cli.demo.survival import confirm
from quorlite.cli.transfer.tables import insert_statement

ORDERS = 1000
LATE_ORDERS = 10
JOIN = "SELECT orders.id, name, stock FROM orders JOIN parts ON part = parts.id WHERE late"


def join_across_nodes(url: str, prefix: str, parts: Mapping[str, Mapping[str, str]]) -> None:
    """Join the imported `parts` to another table, through a node at `url` that holds neither."""
    # The same orders every time, so that the planner's estimates and its choice are too.
    ordered = list(parts.values())[:: len(parts) // ORDERS]
    late = range(0, ORDERS, ORDERS // LATE_ORDERS)
    orders = [(number, part["id"], number in late) for number, part in enumerate(ordered)]
    with quorlite.connect(url, discover=False) as db:
        _create_tables(db, prefix, orders)
        click.echo(
            f"  The {len(parts):,} parts are now a table on n2. "
            f"Of {ORDERS:,} orders on n3, {LATE_ORDERS} are late."
        )
        click.echo(f"  > EXPLAIN {JOIN}")
        for (line,) in db.sql(f"EXPLAIN {JOIN}").rows:
            click.echo(f"  {line}")
        planned, shipped = db.sql(JOIN), db.sql(JOIN, strategy="ship")
    expected = [[number, ordered[number]["name"], int(ordered[number]["stock"])] for number in late]
    moved, whole = planned.stats["bytes_moved"], shipped.stats["bytes_moved"]
    confirm(
        audit_join(expected, planned, shipped),
        f"The semijoin and ship both give the right {LATE_ORDERS} rows.",
        f"The semijoin moved {moved:,} bytes and ship {whole:,}: it saved {whole - moved:,} bytes.",
    )


def audit_join(
    expected: list[list[object]], planned: quorlite.SqlResult, shipped: quorlite.SqlResult
) -> list[str]:
    faults = [
        f"{name} gave the wrong rows"
        for name, result in (("the planned join", planned), ("ship", shipped))
        if sorted(result.rows) != expected
    ]
    if "semijoin" not in planned.stats["strategies"]:
        faults.append(f"the planner chose {planned.stats['strategies']}, not a semijoin")
    if planned.stats["bytes_moved"] >= shipped.stats["bytes_moved"]:
        faults.append("the planned join moved no fewer bytes than ship")
    return faults


def _create_tables(db: quorlite.Database, prefix: str, orders: list[tuple[int, str, bool]]) -> None:
    db.sql("CREATE TABLE parts (id TEXT PRIMARY KEY, name TEXT, stock INT) WITH (nodes = 'n2')")
    db.sql("CREATE TABLE orders (id INTEGER PRIMARY KEY, part TEXT, late INT) WITH (nodes = 'n3')")
    db.sql(
        "INSERT INTO parts SELECT json_extract(value, '$.id'), json_extract(value, '$.name'), "
        "json_extract(value, '$.stock') FROM kv WHERE key GLOB ?",
        [f"{prefix}*"],
    )
    db.sql(
        insert_statement("orders", ["id", "part", "late"], len(orders)),
        [value for order in orders for value in order],
    )
