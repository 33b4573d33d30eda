"""The blocking watch: each method runs the coroutine of the same name to its end."""

from typing import Self

from quorlite._core.watch import AsyncWatch, Commit
from quorlite._transport.blocking import run_inline


class Watch:
    """An endless iterator of commits, made by `Database.watch`. It is for one thread at a time."""

    def __init__(self, core: AsyncWatch) -> None:
        self._core = run_inline(core._start())

    @property
    def version(self) -> int:
        """Every commit through this version has been given, or was before the watch began."""
        return self._core.version

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Commit:
        return run_inline(self._core.__anext__())

    def poll(self, timeout: float = 0) -> Commit | None:
        """The next commit, or None if none has reached the node in `timeout` seconds."""
        return run_inline(self._core.poll(timeout))
