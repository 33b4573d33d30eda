"""Reading a write-ahead log that nobody is writing, and correcting its damaged bytes.

SQLite takes the first frame that fails its checksum for the torn end of the log, and drops every
commit after it. That checksum is linear, so it also tells which byte has changed, if only one has.
"""

import struct
from dataclasses import dataclass, field
from typing import BinaryIO

from quorlite.nodes.checksums import FRAME_HEADER_BYTES, PAGE_BYTES, WAL_HEADER_BYTES

# From SQLite's description of its file formats. The magic number gives the order of bytes.
_ORDERS = {bytes.fromhex("377f0682"): "<", bytes.fromhex("377f0683"): ">"}
_WORD = 2**32

_Checksum = tuple[int, int]


@dataclass
class Log:
    """What the committed frames of a log hold."""

    # By number, where each page's latest version is in the file, or that page once corrected.
    pages: dict[int, int | bytes] = field(default_factory=dict)
    # The size of the database in pages, or 0 if nothing is committed.
    size: int = 0
    # Whether SQLite itself would stop short of some of that.
    corrected: bool = False


def read_log(file: BinaryIO) -> Log:
    log, header = Log(), file.read(WAL_HEADER_BYTES)
    for magic, order in _ORDERS.items() if len(header) == WAL_HEADER_BYTES else ():
        checked = _checked(header[:24], header[24:], (0, 0), order)
        if checked and checked[0].startswith(magic):
            content, checksum = checked
            intact = content + struct.pack(">2I", *checksum) == header
            _read_frames(file, log, content[16:], checksum, order, intact)
            break
    return log


def _read_frames(
    file: BinaryIO, log: Log, salt: bytes, checksum: _Checksum, order: str, intact: bool
) -> None:
    uncommitted: dict[int, int | bytes] = {}
    while len(frame := file.read(FRAME_HEADER_BYTES + PAGE_BYTES)) > FRAME_HEADER_BYTES:
        found = frame[:8] + frame[FRAME_HEADER_BYTES:]
        whole = len(found) == 8 + PAGE_BYTES
        if not (whole and (checked := _checked(found, frame[16:24], checksum, order))):
            return
        content, checksum = checked
        intact &= content == found and frame[8:24] == salt + struct.pack(">2I", *checksum)
        number, size = struct.unpack_from(">2I", content)
        uncommitted[number] = file.tell() - PAGE_BYTES if content == found else content[8:]
        if size:
            log.pages |= uncommitted
            log.size, log.corrected, uncommitted = size, not intact, {}


def _checked(
    content: bytes, stored: bytes, seed: _Checksum, order: str
) -> tuple[bytes, _Checksum] | None:
    """Give the content and its checksum as written, if at most one byte of them has changed."""
    shape = f"{order}{len(content) // 4}I"
    words = list(struct.unpack(shape, content))
    first, second = seed
    for one, other in zip(words[::2], words[1::2], strict=True):
        first = (first + one + second) % _WORD
        second = (second + other + first) % _WORD
    written = struct.unpack(">2I", stored)
    if _bytes_apart((first, second), written) <= 1:
        return content, (first, second)
    error = (written[0] - first, written[1] - second)
    # What adding 1 to each word of a pair does to the two halves, from the last pair backwards.
    effects = [(1, 1), (0, 1)]
    for start in range(len(words) - 2, -1, -2):
        for place, effect in enumerate(effects, start):
            # They are neighbours in Fibonacci's sequence, so one is odd and has an inverse.
            half = effect[1] % 2
            change = error[half] * pow(effect[half], -1, _WORD)
            word = (words[place] + change) % _WORD
            explains = (change * effect[1 - half] - error[1 - half]) % _WORD == 0
            if explains and _bytes_apart((word,), (words[place],)) == 1:
                words[place] = word
                return struct.pack(shape, *words), written
        effects = [(a + b, a + 2 * b) for a, b in effects]
        effects = [(a % _WORD, b % _WORD) for a, b in effects]
    return None


def _bytes_apart(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    differences = (a ^ b for a, b in zip(one, other, strict=True))
    return sum(4 - difference.to_bytes(4).count(0) for difference in differences)
