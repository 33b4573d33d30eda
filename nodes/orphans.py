"""Finds the leaves of a table that a damaged page above them has cut off.

SQLite reaches a row only through its table's inner pages, and one of those stands over hundreds of
leaves. A whole leaf that belongs to no tree, and is not free, can only be from below such a page.
The layouts here are from SQLite's description of its file format.
"""

import struct
from collections.abc import Mapping
from contextlib import suppress

from quorlite.nodes.checksums import DATABASE_HEADER_BYTES, PAGE_BYTES, Damaged
from quorlite.nodes.stopped_file import SIZE_IN_PAGES, StoppedFile

_INNER_PAGE, _LEAF = 0x05, 0x0D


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
        reached.update(file.free_pages())
    except Damaged:
        # A free page may be an old copy of a leaf.
        return {}
    leaves = []
    # So may a page past the end that the header gives, if the file has yet to be cut there. A page
    # of the pointer map begins with a number below 6, and is never taken for a leaf.
    last = min(int.from_bytes(file.page(1)[SIZE_IN_PAGES]), file.size_bytes // PAGE_BYTES)
    for number in range(2, last + 1):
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
