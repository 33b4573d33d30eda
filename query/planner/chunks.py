"""Encodes a fragment's output as chunks of bytes: rows, keys, a Bloom filter or a sketch."""

import heapq
import operator
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import msgspec

from quorlite.protocol import limits
from quorlite.protocol.fragments import Form, Fragment
from quorlite.protocol.items import Record, Values, size_of
from quorlite.protocol.key_encoding import hash_of
from quorlite.query.planner.bloom import bloom_filter

SKETCH_HASHES = 256
SKETCH_HASH_BITS = 32

_decode_rows = msgspec.msgpack.Decoder(list[Values]).decode

# A packed chunk has the number of its part of the output, its count of rows, and its bytes.
Packed = tuple[int, int, bytes]


class Sketch(Record, frozen=True):
    """Summarises one node's values of a column by their smallest hashes.

    Every column is sampled by the same hash, so two sketches show how far their columns overlap.
    """

    distinct: int
    hashes: list[int]
    packed_bytes_per_key: float
    rows: int
    # This counts the rows of the most common values that repeat, by their hashes.
    common: dict[int, int]


def pack(fragment: Fragment, rows: Iterator[Values]) -> Iterator[Packed]:
    """Encode a fragment's rows in the form that it asks for."""
    if fragment.form is Form.ROWS:
        yield from _pack_rows(fragment, rows)
    elif fragment.form is Form.KEYS:
        for batch in _batches(rows):
            yield 0, len(batch), _pack_keys([key for (key,) in batch])
    elif fragment.form is Form.BLOOM:
        hashes = array("Q", (hash_of(key, fragment.collation) for (key,) in rows))
        yield 0, len(hashes), bloom_filter(hashes, fragment.bits_per_key)
    else:
        yield 0, 1, msgspec.msgpack.encode(_sketch(rows, fragment.collation))


def unpack(form: Form, chunk: bytes) -> list[Values]:
    """Decode a chunk of rows or of keys. Each key becomes a row of one column."""
    if form is Form.ROWS:
        return _decode_rows(chunk)
    differences, keys = msgspec.msgpack.decode(zlib.decompress(chunk))
    return [(key,) for key in (accumulate(keys) if differences else keys)]


def _pack_rows(fragment: Fragment, rows: Iterator[Values]) -> Iterator[Packed]:
    """Encode whole rows, split by hash into one part for each receiver if they are routed."""
    routing = fragment.routing
    parts = max(routing.parts) + 1 if routing else 1
    buffers, counts = [bytearray() for _ in range(parts)], [0] * parts
    encode_into = msgspec.msgpack.Encoder().encode_into

    def emptied(part: int) -> Packed:
        # The rows are already encoded, and need only a MessagePack list's header.
        packed = (part, counts[part], b"\xdd" + counts[part].to_bytes(4) + buffers[part])
        buffers[part], counts[part] = bytearray(), 0
        return packed

    part = 0
    for row in rows:
        if routing:
            part = routing.parts[
                hash_of(row[routing.column], routing.collation) % len(routing.parts)
            ]
        encode_into(row, buffers[part], -1)
        counts[part] += 1
        if len(buffers[part]) >= limits.CHUNK_BYTES:
            yield emptied(part)
    yield from (emptied(part) for part in range(parts) if counts[part])


def _batches(rows: Iterable[Values]) -> Iterator[list[Values]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += 8 if type(row[0]) is int else size_of(row)
        if size >= limits.CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pack_keys(keys: list[Any]) -> bytes:
    """Compress sorted keys. Integers are stored as their differences, which are small."""
    whole = all(type(key) is int for key in keys)
    listed = list(map(operator.sub, keys, [0, *keys])) if whole else keys
    return zlib.compress(msgspec.msgpack.encode((whole, listed)), 3)


def _sketch(rows: Iterable[Values], collation: str) -> Sketch:
    """Build a sketch from a column's distinct values, each with its number of rows."""
    smallest: list[int] = []
    common: list[tuple[int, int]] = []
    distinct, total, bytes_per_key = 0, 0, 0.0
    for batch in _batches(rows):
        keys, counts = map(list, zip(*batch, strict=True))
        distinct, total = distinct + len(keys), total + sum(counts)
        bytes_per_key = bytes_per_key or len(_pack_keys(keys)) / len(keys)
        hashes = [hash_of(key, collation) >> (64 - SKETCH_HASH_BITS) for key in keys]
        smallest = heapq.nsmallest(SKETCH_HASHES, {*hashes, *smallest})
        common += [(-n, hashed) for n, hashed in zip(counts, hashes, strict=True) if n > 1]
        common = heapq.nsmallest(SKETCH_HASHES, common)
    return Sketch(
        distinct=distinct,
        hashes=smallest,
        packed_bytes_per_key=bytes_per_key,
        rows=total,
        common={hashed: -n for n, hashed in common},
    )
