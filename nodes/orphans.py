"""Finds the leaves of a table that a damaged page above them has cut off.

SQLite reaches a row only through its table's inner pages, and one of those stands over hundreds of
leaves. A whole leaf that belongs to no tree, and is not free, can only be from below such a page.
The layouts here are from SQLite's description of its file format.
"""

import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress

from quorlite.nodes.checksums import DATABASE_HEADER_BYTES, PAGE_BYTES, Damaged
from quorlite.nodes.stopped_file import StoppedFile

_INNER_PAGE, _LEAF = 0x05, 0x0D
_FIRST_FREE_TRUNK = 32


def orphaned_leaves(file: StoppedFile, roots: Mapping[str, int]) -> dict[str, list[int]]:
    """Give the leaves that a table has lost, under its name. `roots` has every table with rowids.

    Nothing in a leaf says whose it is, so this gives nothing if two tables are damaged.
    """
    reached: set[int] = set()
    broken = [name for name, root in roots.items() if not _visit_tree(file, root, reached)]
    # A first page that stands in for a damaged one lists no free pages.
    if len(broken) != 1 or file.patches:
        return {}
    try:
        reached.update(_free_pages(file))
    except Damaged:
        # A free page may be an old copy of a leaf.
        return {}
    leaves = []
    for number in range(2, file.size_bytes // PAGE_BYTES + 1):
        with suppress(Damaged):
            if number not in reached and file.page(number)[0] == _LEAF:
                leaves.append(number)
    return {broken[0]: leaves}


def _visit_tree(file: StoppedFile, root: int, reached: set[int]) -> bool:
    """Note the pages of one tree, and say whether all of them could be read."""
    whole, pending = True, [root]
    while pending:
        if (number := pending.pop()) in reached:
            continue
        reached.add(number)
        try:
            page, start = file.page(number), DATABASE_HEADER_BYTES * (number == 1)
            if page[start] == _INNER_PAGE:
                cells, last = struct.unpack_from(">3xH3xI", page, start)
                offsets = struct.unpack_from(f">{cells}H", page, start + 12)
                pending += [last, *(int.from_bytes(page[at : at + 4]) for at in offsets)]
            elif page[start] != _LEAF:
                whole = False
        except (Damaged, struct.error):
            whole = False
    return whole


def _free_pages(file: StoppedFile) -> Iterator[int]:
    (trunk,) = struct.unpack_from(">I", file.page(1), _FIRST_FREE_TRUNK)
    trunks = set()
    while trunk:
        following, count = struct.unpack_from(">2I", page := file.page(trunk))
        if trunk in trunks or count > PAGE_BYTES // 4 - 2:
            raise Damaged("the list of free pages makes no sense")
        trunks.add(trunk)
        yield from (trunk, *struct.unpack_from(f">{count}I", page, 8))
        trunk = following
