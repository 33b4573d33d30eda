"""Packs many new rows of a table into a block, which nodes pass on and store as a whole.

A block is a few strings of bytes in a message and in a prepare record. A replica locks it, checks
it and inserts it without looking at any one row, unless something else has touched its keys.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

import msgspec

from quorlite.protocol import limits
from quorlite.protocol.catalog import BUILT_IN_TABLES
from quorlite.protocol.items import Change, Item, Record, Row, Span, Values, Write, keys_of

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Any]).decode


class Block(Record, frozen=True):
    """Stands for writes that are all `is_new`, of equally wide rows. No key comes twice."""

    # The narrowest range that has all its keys.
    bounds: Span
    shards: tuple[int, ...]
    count: int
    width: int
    # Each of these is one flat array. The last has the values of one row after another.
    packed_keys: bytes
    packed_shards: bytes
    packed_values: bytes

    @property
    def table(self) -> int:
        return self.bounds.table

    def keys(self) -> list[bytes]:
        return _decode(self.packed_keys)

    def shard_of_each(self) -> list[int]:
        return _decode(self.packed_shards)

    def values(self) -> list[Any]:
        return _decode(self.packed_values)

    def items(self) -> list[Item]:
        return list(map(Item, repeat(self.table), self.keys(), self.shard_of_each()))

    def rows(self) -> Iterable[Values]:
        return zip(*[iter(self.values())] * self.width, strict=True)

    def writes(self) -> list[Write]:
        pairs = zip(self.items(), self.rows(), strict=True)
        return [Write(item, row, is_new=True) for item, row in pairs]

    def changes(self, version: int) -> list[Change]:
        return list(map(Change, self.items(), map(Row, repeat(version), self.rows())))


def pack(writes: list[Write]) -> tuple[list[Write], tuple[Block, ...]]:
    """Make a block of each table's new rows, if many. Return the other writes, and the blocks."""
    # A block is stored at once, so a few rows are better left to share a flush with others.
    least = limits.SLICE_ROWS // 10
    if len(writes) < least:
        return writes, ()
    kinds: defaultdict[tuple[int, int] | None, list[Write]] = defaultdict(list)
    for write in writes:
        kinds[_kind_of(write)].append(write)
    rest, blocks = kinds.pop(None, []), []
    for kind, alike in kinds.items():
        if kind and len(alike) >= least and (block := block_of(alike, *kind)):
            blocks.append(block)
        else:
            rest += alike
    return (rest, tuple(blocks)) if blocks else (writes, ())


def _kind_of(write: Write) -> tuple[int, int] | None:
    """Give the table and the width of a write that may go into a block."""
    # A row of a built-in table may start a timer or define a table, so each is looked at.
    table, values = write.item.table, write.values
    if write.is_new and values and not write.earlier and table not in BUILT_IN_TABLES:
        return table, len(values)
    return None


def block_of(writes: list[Write], table: int, width: int) -> Block | None:
    """Pack some rows of a table, unless a key comes twice."""
    items = [write.item for write in writes]
    keys, shards = list(keys_of(items)), [item.shard for item in items]
    if len(set(keys)) < len(keys):
        return None
    values = list(chain.from_iterable([write.values or () for write in writes]))
    return Block(
        Span(table, min(keys), max(keys) + b"\0"),
        tuple(sorted(set(shards))),
        len(keys),
        width,
        *map(_encode, (keys, shards, values)),
    )
