"""Cuts a long loop into slices, so that a node's heartbeats keep flowing while it runs.

Peers drop the locks of a node that falls silent, which would fail the very transaction that kept
it busy.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

from quorlite.protocol import limits

Element = TypeVar("Element")


async def in_slices(elements: Iterable[Element], times: int = 1) -> AsyncIterator[list[Element]]:
    """Yield lists of the elements, and let the event loop run after each one that is full.

    Work that is so many `times` lighter than usual gets lists that much longer.
    """
    remaining, most = iter(elements), times * limits.SLICE_ROWS
    while some := list(islice(remaining, most)):
        yield some
        if len(some) == most:
            await asyncio.sleep(0)
