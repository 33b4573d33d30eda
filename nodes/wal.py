"""Reads a write-ahead log that nobody is writing, past a damaged byte.

SQLite takes the first frame that fails its checksum for the torn end of the log, and drops every
commit after it. That checksum is linear, so it also tells which single bytes could be to blame.
If one is certain, it is corrected. If several in the frame's page could be, just that page is lost,
and most pages are written again in a later frame. A torn frame has no such explanation.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from quorlite.nodes.checksums import FRAME_BYTES, FRAME_HEADER_BYTES, PAGE_BYTES, WAL_HEADER_BYTES

# From SQLite's description of its file formats. The magic number gives the order of bytes.
_ORDERS = {bytes.fromhex("377f0682"): "<", bytes.fromhex("377f0683"): ">"}
# A frame's checksum covers its page's number, the database's size if it commits, and the page.
_HEAD_WORDS = 2
_WORD = 2**32
# A change above these bits of a word leaves too few in the checksum to be sure of its place.
_TELLING_BITS = 2**16

_Checksum = tuple[int, int]


@dataclass
class Log:
    """Describes what the committed frames of a write-ahead log hold."""

    # By number, where each page's latest version is in the file. A damaged one is given as
    # corrected, or as no bytes.
    pages: dict[int, int | bytes] = field(default_factory=dict)
    # The size of the database in pages, or 0 if nothing is committed.
    size: int = 0
    # Whether SQLite itself would stop short of some of that.
    damaged: bool = False


def read_log(file: BinaryIO) -> Log:
    log, header = Log(), file.read(WAL_HEADER_BYTES)
    if len(header) < WAL_HEADER_BYTES:
        return log
    order = _ORDERS.get(header[:4], "=")
    written = _stored(header[24:])
    computed = _checksum(struct.unpack(f"{order}6I", header[:24]), (0, 0))
    # Each checksum starts from the one before. After damage, either of two may be the true one.
    seeds, intact = {written, computed}, written == computed
    shape = struct.Struct(f"{order}{_HEAD_WORDS + PAGE_BYTES // 4}I")
    uncommitted: dict[int, int | bytes] = {}
    while len(frame := file.read(FRAME_BYTES)) == FRAME_BYTES:
        head, written = frame[:8], _stored(frame[16:24])
        words = list(shape.unpack(head + frame[FRAME_HEADER_BYTES:]))
        sums = {_checksum(words, seed) for seed in seeds}
        page: int | bytes = file.tell() - PAGE_BYTES
        intact &= written in sums and frame[8:16] == header[16:24]
        if written not in sums:
            right = _correct(words, min(sums), written) if len(sums) == 1 else 0
            if not right:
                break
            content = shape.pack(*words)[: 4 * right]
            head, page = content[:8], content[8:]
        seeds = {written} if written in sums else {written, *sums}
        number, size = struct.unpack(">2I", head)
        uncommitted[number] = page
        if size:
            log.pages |= uncommitted
            log.size, log.damaged, uncommitted = size, not intact, {}
    return log


def _stored(checksum: bytes) -> _Checksum:
    return int.from_bytes(checksum[:4]), int.from_bytes(checksum[4:])


def _checksum(words: list[int] | tuple[int, ...], seed: _Checksum) -> _Checksum:
    first, second = seed
    for one, other in zip(words[::2], words[1::2], strict=True):
        first = (first + one + second) % _WORD
        second = (second + other + first) % _WORD
    return first, second


def _correct(words: list[int], computed: _Checksum, written: _Checksum) -> int:
    """Correct a frame's words if that is safe, and give how many are right from the first on."""
    error = (written[0] - computed[0], written[1] - computed[1])
    suspects = dict(_explanations(words, error))
    checksum_is_suspect = sum(map(_bytes_apart, computed, written)) == 1
    # A change to the last word looks like one to the checksum. A page does not use that word.
    if checksum_is_suspect:
        suspects.pop(len(words) - 1, None)
    if len(suspects) + checksum_is_suspect == 1 and (error[0] | error[1]) % _TELLING_BITS:
        for place, word in suspects.items():
            words[place] = word
        return len(words)
    if (suspects or checksum_is_suspect) and all(place >= _HEAD_WORDS for place in suspects):
        return _HEAD_WORDS
    return 0


def _explanations(words: list[int], error: _Checksum) -> Iterator[tuple[int, int]]:
    """Give the place and the value of each word that, changed in one byte, would undo an error."""
    # What adding 1 to each word of a pair does to the two halves, from the last pair backwards.
    effects = [(1, 1), (0, 1)]
    for start in range(len(words) - 2, -1, -2):
        for place, effect in enumerate(effects, start):
            # They are neighbours in Fibonacci's sequence, so one is odd and has an inverse.
            half = effect[1] % 2
            change = error[half] * pow(effect[half], -1, _WORD)
            word = (words[place] + change) % _WORD
            explains = (change * effect[1 - half] - error[1 - half]) % _WORD == 0
            if explains and _bytes_apart(word, words[place]) == 1:
                yield place, word
        effects = [((a + b) % _WORD, (a + 2 * b) % _WORD) for a, b in effects]


def _bytes_apart(one: int, other: int) -> int:
    return 4 - (one ^ other).to_bytes(4).count(0)
