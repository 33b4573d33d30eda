"""Damage to the bytes of a database, aimed at one of its tables or indexes."""

from contextlib import closing

from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.nodes.sqlite import connect


def pages_of(file, name, kind="leaf"):
    """The offsets of those pages of a table or index, in its order."""
    image = bytearray(file)
    # A database in memory cannot have a write-ahead log.
    image[18:20] = b"\1\1"
    with closing(connect()) as database:
        database.deserialize("main", image)
        query = "SELECT pageno FROM dbstat WHERE name GLOB ? AND pagetype = ? ORDER BY path"
        return [(number - 1) * PAGE_BYTES for (number,) in database.execute(query, (name, kind))]


def zero(*names, kind="leaf", which=0):
    def spoil(file):
        for offset in [pages_of(file, name, kind)[which] for name in names]:
            file[offset : offset + PAGE_BYTES] = bytes(PAGE_BYTES)

    return spoil


def zero_leaf_with(name, marker):
    def spoil(file):
        [offset] = [at for at in pages_of(file, name) if marker in file[at : at + PAGE_BYTES]][:1]
        file[offset : offset + PAGE_BYTES] = bytes(PAGE_BYTES)

    return spoil


def zero_pages_with(marker):
    def spoil(file):
        assert marker in file
        while (found := file.find(marker)) >= 0:
            offset = found - found % PAGE_BYTES
            file[offset : offset + PAGE_BYTES] = bytes(PAGE_BYTES)

    return spoil


def flip_in(marker, bit=1):
    def spoil(file):
        file[file.index(marker) + len(marker) - 1] ^= bit

    return spoil


def spoil_file(path, spoil):
    """In place, so that a node which has the file open sees it."""
    spoil(content := bytearray(before := path.read_bytes()))
    with path.open("r+b") as file:
        for offset in range(0, len(content), PAGE_BYTES):
            if content[offset : offset + PAGE_BYTES] != before[offset : offset + PAGE_BYTES]:
                file.seek(offset)
                file.write(content[offset : offset + PAGE_BYTES])
