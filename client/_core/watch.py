"""Follows the commits to a prefix or a table.

Each request names the version that has been reached, so any node can continue the watch.
"""

import math
import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from quorlite._transport.router import LONGEST_PAUSE_SECONDS, Router
from quorlite._wire import requests
from quorlite._wire.answers import decode_raw
from quorlite._wire.values import decode
from quorlite.protocol.answers import data
from quorlite.protocol.errors import BadRequest, Unavailable
from quorlite.protocol.sql_values import from_json

# A node answers by then anyway. A short wait lets a frozen node be noticed soon.
LONGEST_WAIT_SECONDS = 2.0


@dataclass(frozen=True)
class Change:
    """Describes a write to one key or row.

    `json` is the exact text of the new value, or None if it was deleted.
    """

    key: Any
    json: str | None

    @property
    def deleted(self) -> bool:
        return self.json is None

    @cached_property
    def value(self) -> Any:
        if self.json is None:
            return None
        return decode(self.json) if isinstance(self.key, str) else _columns(decode(self.json))


@dataclass(frozen=True)
class Commit:
    """Holds every watched change that has one version."""

    version: int
    changes: list[Change]


def _columns(row: dict[str, Any]) -> dict[str, Any]:
    return {name: from_json(value) for name, value in row.items()}


def _change_in(answer: data.Change) -> Change:
    key = decode_raw(answer.key)
    return Change(
        key if isinstance(key, str) else _columns(key), str(answer.value, "utf-8") or None
    )


class AsyncWatch:
    """Offers the methods of `Watch` to asyncio.

    It starts when it is awaited, or else when it is first read.
    """

    def __init__(self, router: Router, prefix: str, table: str | None, after: int | None) -> None:
        if prefix and table is not None:
            raise BadRequest("Watch either a prefix or a table.")
        self._router = router
        self._subject = requests.present(prefix=prefix, table=table)
        self._started = False
        self._fetched_through = self._version = after
        self._unread: deque[Commit] = deque()

    @property
    def version(self) -> int:
        if self._version is None:
            raise BadRequest("The watch has not started; await it first.")
        return self._version

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Commit:
        commit = await self.poll(math.inf)
        assert commit
        return commit

    async def poll(self, timeout: float = 0) -> Commit | None:
        give_up = time.monotonic() + timeout
        await self._start()
        while not self._unread:
            await self._fetch(min(max(0, give_up - time.monotonic()), LONGEST_WAIT_SECONDS))
            if time.monotonic() >= give_up:
                break
        commit = self._unread.popleft() if self._unread else None
        self._version = commit.version if commit and self._unread else self._fetched_through
        return commit

    async def _start(self) -> Self:
        if not self._started:
            await self._fetch(wait=0)
            self._started = True
            if self._version is None:
                commits = self._unread
                self._version = commits[0].version - 1 if commits else self._fetched_through
        return self

    async def _fetch(self, wait: float) -> None:
        """Fetch the next commits, for which the node may wait up to `wait` seconds."""
        request = requests.changes(self._subject, self._fetched_through, wait)
        give_up = time.monotonic() + self._router.timeout
        while True:
            try:
                batch = await self._router.call_unqueued(request, data.Changes)
                break
            except Unavailable as error:
                if not error.retryable or time.monotonic() >= give_up:
                    raise
                await self._router.transport.sleep(LONGEST_PAUSE_SECONDS)
        self._unread += [
            Commit(commit.version, [_change_in(change) for change in commit.changes])
            for commit in batch.commits
        ]
        self._fetched_through = batch.version
