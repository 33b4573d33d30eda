"""Implements the blocking watch, whose methods each run the coroutine of the same name."""

from typing import Self

from quorlite._core.watch import AsyncWatch, Commit
from quorlite._transport.blocking import run_inline


class Watch:
    """Iterates without end over commits.

    It is made by `Database.watch`, and is for one thread at a time.
    """

    def __init__(self, core: AsyncWatch) -> None:
        self._core = run_inline(core._start())

    @property
    def version(self) -> int:
        """Return the version from which a new watch could resume.

        Every commit through it has been returned already, or was before this watch began.
        """
        return self._core.version

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Commit:
        return run_inline(self._core.__anext__())

    def poll(self, timeout: float = 0) -> Commit | None:
        """Return the next commit, or None if none reaches the node within `timeout` seconds."""
        return run_inline(self._core.poll(timeout))
