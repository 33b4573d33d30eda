"""Provides the scratch database of a write that is too large for memory. It has whole tables."""

from collections.abc import Callable
from functools import partial

from quorlite.protocol.errors import TooLarge
from quorlite.protocol.limits import Limits
from quorlite.protocol.runtime import Result
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.scratch.metering import FileMeter
from quorlite.query.scratch.worker import Arguments


def too_much_on_disk(allowed: Limits) -> TooLarge:
    return TooLarge(
        f"A large write or a new unique index may use {allowed.spill_bytes:,} bytes of the "
        "temporary directory (spill_bytes), for the rows that it reads and makes. "
        "Nothing was written.",
        "spill_bytes",
    )


class SpillDatabase(ScratchDatabase):
    """Keeps its journal on disk too, and holds its files to a limit. It is used once."""

    _meter: FileMeter

    def open(self, allowed: Limits, on_growth: Callable[[int], None]) -> None:
        self.reusable = False
        self._meter = FileMeter(allowed.spill_bytes, partial(too_much_on_disk, allowed), on_growth)
        self.defer(self._journal_on_disk)

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        def metered() -> Result:
            with self._meter:
                return job(*arguments)

        return await super().run(metered)

    def close(self) -> None:
        """Close it on a thread, since undoing its changes and freeing its files take a while."""
        self._workers.start(self.connection.close)

    def _journal_on_disk(self) -> None:
        self.connection.pragma("journal_mode", "DELETE")
