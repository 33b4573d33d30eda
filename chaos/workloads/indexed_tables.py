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
    # Given the number of a key and a number that no other write has, this returns a row.
    row: Callable[[int, int], Row]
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
    # A search fixes this column first, and has this condition of a partial index.
    leading: str = ""
    condition: str = ""
    descending: bool = False


def orderings(space: str, random: Random) -> list[Ordering]:
    """Return every ordering of the tables that are named after `space`."""

    def number() -> Json:
        return random.choice((*NUMBERS, *NUMBERS, None, 4.5))

    def item(key: int, note: int) -> Row:
        return {
            "id": key,
            "owner": random.choice(OWNERS),
            "due": number(),
            "size": number(),
            "name": random.choice(NAMES),
            "state": random.choice(("open", "open", "done")),
            "doc": json.dumps({"n": number()}),
            "note": note,
        }

    def booking(key: int, note: int) -> Row:
        hour, owner = divmod(key, len(OWNERS))
        return {"owner": owner, "hour": hour, "size": number(), "note": note}

    def entry(key: int, note: int) -> Row:
        value = {space: number(), "owner": random.choice(OWNERS), f"{space}_note": note}
        return {"key": keys[key], "value": json.dumps(value, separators=(",", ":"))}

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
    is_open, in_doc = "state = 'open'", "json_extract(doc, '$.n')"
    in_value = f"(value ->> '$.{space}')"
    return [
        Ordering(items, "size", NUMBERS, "size", "(size)"),
        Ordering(items, "owner", OWNERS, "owner", "(owner)"),
        Ordering(items, "due", NUMBERS, "due", "(owner, due)", leading="owner"),
        Ordering(items, "due", NUMBERS, "due", "(due DESC)", descending=True),
        Ordering(items, "name COLLATE NOCASE", NAMES, "name", "(name COLLATE NOCASE)"),
        Ordering(items, "due", NUMBERS, "due", f"(due) WHERE {is_open}", condition=is_open),
        Ordering(items, "lower(name)", sorted({n.lower() for n in NAMES}), "name", "(lower(name))"),
        Ordering(items, in_doc, NUMBERS, "doc", f"({in_doc})"),
        Ordering(items, "id", range(KEYS), "note"),
        Ordering(bookings, "hour", range(KEYS // len(OWNERS)), "note", leading="owner"),
        Ordering(bookings, "size", NUMBERS, "size", "(size)"),
        Ordering(kv, "key", keys, "value"),
        Ordering(kv, in_value, NUMBERS, "value", f"({in_value})"),
    ]
