"""Picks the damage that a failing disk does to a node's rows, indexes, header or log."""

from dataclasses import dataclass
from random import Random

from quorlite.nodes.checksums import DATABASE_HEADER_BYTES, PAGE_BYTES

# The first byte of a page that is a leaf, from SQLite's description of its file format.
_LEAVES = {"rows": b"\x0d", "index": b"\x0a"}
TARGETS = ("rows", "index", "header", "wal")


@dataclass(frozen=True)
class DiskDamage:
    """This describes one act of damage: which part of a file it hits, and how badly."""

    target: str
    # A block of zeros loses data. One changed byte does not, so a sole replica must bear it too.
    zeroes_a_block: bool
    random: Random

    def aimed_at(self, file: bytes) -> tuple[int, bytes]:
        """Give an offset in the file, and the bytes to put there."""
        starts = range(0, len(file), PAGE_BYTES)
        leaf = _LEAVES.get(self.target)
        start = self.random.choice([s for s in starts if file[s : s + 1] == leaf] or starts)
        block = range(start, min(start + PAGE_BYTES, len(file)))
        if self.target == "header":
            block = range(PAGE_BYTES if self.zeroes_a_block else DATABASE_HEADER_BYTES)
        if self.zeroes_a_block:
            return block.start, bytes(len(block))
        # Most of a small table's page is unused, and all zeros.
        offset = self.random.choice([at for at in block if file[at]] or block)
        flipped = file[offset] ^ (1 << self.random.randrange(8))
        return offset, bytes([self.random.choice((0, flipped, flipped))])
