"""Defines the tables of the `predicates` workload, and the orders in which they can be searched."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from quorlite.chaos.workloads.attempts import Json

# About three quarters of the keys have a row. So one owner's rows, or a wide range, fill more than
# the first page of an index.
KEYS = 24
OWNERS = range(3)
NUMBERS = range(10)
# Their order under NOCASE differs from that of their bytes.
NAMES = ("a", "A", "ab", "aB", "b", "B", "Bc", "c", "C", "d")

Row = dict[str, Json]


@dataclass(frozen=True)
class Table:
    """A table has a fixed set of keys, and can make up a row for any of them."""

    name: str
    # What follows the name in CREATE TABLE. It is empty for `kv`.
    definition: str
    key: tuple[str, ...]
    # This takes the number of a key, a number that no other write has, and any values that the
    # row's terms must have, by their columns.
    row: Callable[[int, int, Row], Row]
    # The expression by which a row is joined to its owner, and one that no index covers.
    owner: str = "owner"
    note: str = "note"


@dataclass(frozen=True)
class Ordering:
    """An ordering is an index or a primary key, with what a statement needs to search it."""

    table: Table
    # The expression that ranges bound, the values that bound it, and the column that it follows.
    term: str
    bounds: Sequence[Json]
    column: str
    # What follows the table's name in CREATE INDEX. It is empty for a primary key.
    index: str = ""
    # A search fixes this column first.
    leading: str = ""
    # A partial index has only the rows in this state.
    state: str = ""
    descending: bool = False


def orderings(space: str, random: Random) -> list[Ordering]:
    """Return every ordering of the tables that are named after `space`."""

    def number() -> Json:
        return random.choice((*NUMBERS, *NUMBERS, None, 4.5))

    def item(key: int, note: int, aim: Row) -> Row:
        row = {
            "id": key,
            "owner": random.choice(OWNERS),
            "due": number(),
            "size": number(),
            "name": random.choice(NAMES),
            "state": random.choice(("open", "open", "done")),
            "doc": number(),
            "note": note,
        } | aim
        return row | {"doc": json.dumps({"n": row["doc"]})}

    def booking(key: int, note: int, aim: Row) -> Row:
        hour, owner = divmod(key, len(OWNERS))
        return {"owner": owner, "hour": hour, "size": number(), "note": note} | aim

    def entry(key: int, note: int, aim: Row) -> Row:
        row = {"key": keys[key], "value": number()} | aim
        value = {space: row["value"], "owner": random.choice(OWNERS), f"{space}_note": note}
        return row | {"value": json.dumps(value, separators=(",", ":"))}

    keys = [f"{space}/k{key:02}" for key in range(KEYS)]
    items = Table(
        f"{space}_items",
        "(id INTEGER PRIMARY KEY, owner INT, due INT, size, name TEXT, state TEXT, doc, note INT)",
        ("id",),
        item,
    )
    bookings = Table(
        f"{space}_bookings",
        "(owner INT, hour INT, size INT, note INT, PRIMARY KEY (owner, hour)) "
        "WITH (shard_key = 'owner')",
        ("owner", "hour"),
        booking,
    )
    kv = Table("kv", "", ("key",), entry, "(value ->> '$.owner')", f"(value ->> '$.{space}_note')")
    in_doc, in_value = "json_extract(doc, '$.n')", f"(value ->> '$.{space}')"
    return [
        Ordering(items, "size", NUMBERS, "size", "(size)"),
        Ordering(items, "owner", OWNERS, "owner", "(owner)"),
        Ordering(items, "due", NUMBERS, "due", "(owner, due)", leading="owner"),
        Ordering(items, "due", NUMBERS, "due", "(due DESC)", descending=True),
        Ordering(items, "name COLLATE NOCASE", NAMES, "name", "(name COLLATE NOCASE)"),
        Ordering(items, "due", NUMBERS, "due", "(due) WHERE state = 'open'", state="open"),
        Ordering(items, "lower(name)", sorted({n.lower() for n in NAMES}), "name", "(lower(name))"),
        Ordering(items, in_doc, NUMBERS, "doc", f"({in_doc})"),
        Ordering(items, "id", range(KEYS), "id"),
        Ordering(bookings, "hour", range(KEYS // len(OWNERS)), "hour", leading="owner"),
        Ordering(bookings, "size", NUMBERS, "size", "(size)"),
        Ordering(kv, "key", keys, "key"),
        Ordering(kv, in_value, NUMBERS, "value", f"({in_value})"),
    ]
