"""Builds and tests Bloom filters, which stand for a semijoin's keys in fewer bytes.

A filter lets a few other keys through. That only costs bytes, since the join drops their rows.
"""

import struct
from array import array
from collections.abc import Callable
from functools import cache

from quorlite.protocol.key_encoding import hash_of
from quorlite.protocol.sql_values import SqlValue

# This maps a filter's size, in bits for each key, to the share of absent keys that pass it.
BLOOM_FALSE_POSITIVES = {8: 0.036, 12: 0.011, 16: 0.0045, 24: 0.0012}
LARGEST_BLOOM_WORDS = 1024 * 1024


@cache
def _masks() -> tuple[list[int], list[int]]:
    """Return two tables of 64-bit masks, which set three bits and two bits.

    A key takes one mask from each. All five of its bits are in one word, so a test is quick.
    """
    three = [1 << (n & 63) | 1 << (n >> 6 & 63) | 1 << (n * 37 >> 7 & 63) for n in range(4096)]
    return three, [1 << (n & 63) | 1 << (n >> 6) for n in range(4096)]


def bloom_filter(hashes: "array[int]", bits_per_key: int) -> bytes:
    """Build a filter of the keys that have these hashes."""
    size = min(len(hashes) * bits_per_key // 64 + 1, LARGEST_BLOOM_WORDS)
    words, (three, two) = [0] * size, _masks()
    for hashed in hashes:
        # The low bits pick the shard, and so are alike among one node's keys.
        words[(hashed >> 10 & 0x3FFFFFFF) % size] |= three[hashed >> 52] | two[hashed >> 40 & 4095]
    return struct.pack(f"<{size}Q", *words)


def bloom_test(chunks: list[bytes]) -> Callable[[SqlValue, str], bool]:
    """Return a function that says whether a value may be in any of these filters."""
    filters = [array("Q", struct.unpack(f"<{len(chunk) // 8}Q", chunk)) for chunk in chunks]
    three, two = _masks()

    def may_hold(value: SqlValue, collation: str) -> bool:
        hashed = hash_of(value, collation)
        mask, place = three[hashed >> 52] | two[hashed >> 40 & 4095], hashed >> 10 & 0x3FFFFFFF
        # A generator would double the cost of each test.
        for words in filters:  # noqa: SIM110
            if words[place % len(words)] & mask == mask:
                return True
        return False

    return may_hold
