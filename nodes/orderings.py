"""Works out a row's entry in an index, as bytes that sort as the index does.

An entry is the row's encoded terms. A position between entries is some leading terms: alone they
stand before the rows that have them, and with `END` after. The key order of `kv` has no `Ordering`,
and its entries are the keys themselves.

Replicas build a plain index on the columns where they can. Any other is an index on the entry
itself, through a function that cannot fail, since a replica also stores stale rows.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import apsw
import msgspec

from quorlite.nodes import computations
from quorlite.nodes.sqlite import READ_WRITE, connect, define
from quorlite.protocol.intervals import END
from quorlite.protocol.items import Computation, Ordering, Term, Values
from quorlite.protocol.key_encoding import decode_first, encode, inverted
from quorlite.protocol.sql_values import SqlValue

_ENTRY_FUNCTION = "quorlite_entry"
# Only the store's own connection makes this function true (nodes/stand_ins.py).
STAND_IN_CONDITION = "quorlite_is_on"


def encode_term(term: Term, value: SqlValue) -> bytes:
    encoded = encode(value, term.collation)
    return inverted(encoded) if term.descending else encoded


def entry_of(ordering: Ordering | None, row: Values) -> bytes | None:
    """Return a row's entry, or None if the index leaves it out."""
    if ordering is None:
        key: bytes = row[0].encode()
        return key
    try:
        if ordering.condition and _computed(ordering.condition, row) == 0:
            return None
        entry = b""
        for term in ordering.terms:
            value = _computed(term.computation, row) if term.computation else row[term.slot or 0]
            encoded = encode(value, term.collation)
            entry += inverted(encoded) if term.descending else encoded
        return entry
    except IndexError:
        # A row that is too short was written before the index, and is never searched for.
        return None


def _computed(computation: Computation, row: Values) -> SqlValue:
    """Return a value, or NULL if it fails. The row is then still found by its other terms."""
    try:
        return computations.compute(computation, row)
    except computations.FAILURES:
        return None


def after(ordering: Ordering | None, entry: bytes) -> bytes:
    """Return the position just after an entry."""
    return entry + (END if ordering else b"\0")


def prefixes_of(ordering: Ordering, position: bytes) -> list[tuple[SqlValue, bytes]]:
    """Return each term's value in a position, with the position's bytes through that term."""
    prefixes, used = [], 0
    for term in ordering.terms:
        if (rest := position[used:]) in (b"", END):
            break
        value, length = decode_first(inverted(rest) if term.descending else rest)
        used += length
        prefixes.append((value, position[:used]))
    return prefixes


def slots_of(ordering: Ordering) -> list[int]:
    """Return the slots that a row's entry depends on."""
    plain = {term.slot for term in ordering.terms if term.slot is not None}
    return sorted(plain.union(*(each.slots for each in ordering.computations)))


def stored_column(term: Term) -> str:
    return f"c{term.slot}" + f" COLLATE {term.collation}" * bool(term.collation)


def stored_terms(terms: Sequence[Term], reverse: bool = False) -> str:
    """Return plain terms as the SQL of a replica's index, or of an ORDER BY that follows it."""
    return ", ".join(stored_column(term) + " DESC" * (term.descending != reverse) for term in terms)


@lru_cache(maxsize=1024)
def stored_index(ordering: Ordering) -> str:
    """Return the terms of the replicas' index for an ordering."""
    if not ordering.computations:
        return stored_terms(ordering.terms)
    columns = ", ".join(f"c{slot}" for slot in slots_of(ordering))
    return f"{_ENTRY_FUNCTION}(x'{msgspec.msgpack.encode(ordering).hex()}', {columns})"


def connect_replica(
    target: Path | str = ":memory:",
    flags: int = READ_WRITE,
    vfs: str | None = None,
    cached_statements: int = 100,
) -> apsw.Connection:
    """Open a replica's database, with the functions that its indexes call."""
    connection = connect(target, flags, vfs, cached_statements)
    define(connection, _ENTRY_FUNCTION, _entry_function, deterministic=True)
    define(connection, STAND_IN_CONDITION, bool, 0, deterministic=True)
    return connection


@lru_cache(maxsize=1024)
def _decoded(encoded: bytes) -> tuple[Ordering, list[int]]:
    ordering = msgspec.msgpack.decode(encoded, type=Ordering)
    return ordering, slots_of(ordering)


def _entry_function(encoded: bytes, *values: SqlValue) -> bytes | None:
    ordering, slots = _decoded(encoded)
    row: list[SqlValue] = [None] * (slots[-1] + 1)
    for slot, value in zip(slots, values, strict=True):
        row[slot] = value
    return entry_of(ordering, tuple(row))
