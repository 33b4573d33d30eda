"""Gives the rows of a result, wherever they are, a page at a time."""

from collections.abc import AsyncIterator, Iterator
from itertools import chain
from typing import Any, Self

import msgspec

from quorlite._wire.answers import SqlResult, decode_values
from quorlite._wire.requests import Op

_decode_page = msgspec.json.Decoder(list[list[Any]]).decode


def streamed(op: Op) -> Op:
    """Let a statement's result be of any size. Its rows must then be read with `pages_of`."""
    return {**op, "stream": True}


def pages_of(result: SqlResult) -> Iterator[list[list[Any]]]:
    if result.pages is None:
        return iter([result.rows])
    return (decode_values(_decode_page(page)) for page in result.pages)


class RowStream:
    """Gives a result's rows, as lists, with only a few of them in memory at a time.

    It is made by `stream`, and `for` or `async for` goes through it from the start. All the rows
    have arrived by then, so it needs no node, and they cannot stop short.
    """

    def __init__(self, result: SqlResult) -> None:
        self.columns = result.columns
        self.declared_types = result.declared_types
        self.changes = result.changes
        self.version = result.version
        self.stats = result.stats
        self._count = result.streamed.rows if result.streamed else len(result.rows)
        self._result: SqlResult | None = result

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[Any]]:
        return chain.from_iterable(self._pages())

    async def __aiter__(self) -> AsyncIterator[list[Any]]:
        # The import is here so that a blocking program does not wait for asyncio to load.
        from asyncio import sleep

        for page in self._pages():
            for row in page:
                yield row
            await sleep(0)

    def close(self) -> None:
        """Free the rows now, and not once nothing refers to them."""
        result, self._result = self._result, None
        if result and result.pages:
            result.pages.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pages(self) -> Iterator[list[list[Any]]]:
        if self._result is None:
            raise ValueError("The rows have been closed.")
        return pages_of(self._result)
