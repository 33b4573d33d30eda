"""Records the damage that a node's process has found, for its log, status and metrics."""

import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from quorlite.protocol.items import Item

log = logging.getLogger("quorlite")


class DamageLog:
    """Counts and logs findings of damage.

    It outlives the runs of a node, since mending ends one.
    """

    def __init__(self, node: str, wall_micros: Callable[[], int]) -> None:
        self.count = 0
        # The latest finding, in words.
        self.latest: str | None = None
        # Only the layer that knows the schema can name a row.
        self.name_of: Callable[[Item], str] = repr
        self._node = node
        self._wall_micros = wall_micros

    def note(self, what: str) -> None:
        """Count a finding. `what` continues a sentence that begins with the node's name."""
        moment = datetime.fromtimestamp(self._wall_micros() / 1e6, UTC)
        self.count += 1
        self.latest = f"{self._node} {what} at {moment:%Y-%m-%d %H:%M:%S} UTC."

    def log_rows(self, message: str, rows: Sequence[tuple[Item, int]]) -> None:
        """Log a line for each row and version. A table's many markers make one."""
        for name, version in dict.fromkeys((self.name_of(item), version) for item, version in rows):
            log.error("%s", message, extra={"row": name, "version": version})
