"""Writes rows under their keys in batches, and always knows how far it has got.

One batch is in flight while the next is read. With more, a failure could leave holes; with one,
what has been written is always the start of the file.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import quorlite
from quorlite.cli.rows import BadFile, Row
from quorlite.cli.terminal import counted, quoted
from quorlite.protocol.limits import MIB

BATCH_ROWS = 500
BATCH_CHARACTERS = 1 * MIB

Batch = list[tuple[str, Row]]


class KeyWriter:
    def __init__(self, url: str | None, prefix: str) -> None:
        self._db = quorlite.connect(url)
        self._prefix = prefix
        self._last_written: tuple[str, Row] | None = None
        self._rows_in_doubt = 0
        self.rows_written = 0

    def write(self, rows: Iterable[tuple[str, Row]], on_progress: Callable[[int], None]) -> None:
        # Signals reach only the main thread, so none falls between a commit and its counting.
        with ThreadPoolExecutor(1) as sender:
            in_flight: Future[None] | None = None
            try:
                for batch in _batches(rows):
                    if in_flight:
                        in_flight.result()
                        on_progress(self.rows_written)
                    in_flight = sender.submit(self._send, batch)
                if in_flight:
                    in_flight.result()
                    on_progress(self.rows_written)
            except KeyboardInterrupt:
                self.close()  # The request under way gets its answer, but is not sent again.
                raise

    def close(self) -> None:
        self._db.close()

    def what_was_written(self) -> str:
        doubtful = counted(self._rows_in_doubt, "row")
        if self._last_written is None:
            if self._rows_in_doubt:
                return f"The first {doubtful} may have been written, all or none, and no others."
            return "Nothing was written."
        key, row = self._last_written
        perhaps = f"perhaps the next {doubtful} (all or none), " if self._rows_in_doubt else ""
        return (
            f"Written: the first {counted(self.rows_written, 'row')}, up to "
            f"{quoted(self._prefix + key)} on line {row.line}, {perhaps}and no others."
        )

    def _send(self, batch: Batch) -> None:
        try:
            self._db.atomic(
                {"op": "put", "key": self._prefix + key, "value": quorlite.RawJSON(row.json)}
                for key, row in batch
            )
        except quorlite.OutcomeUnknown:
            self._rows_in_doubt = len(batch)
            raise quorlite.Unavailable("The cluster did not say how a batch ended.") from None
        except (quorlite.TooLarge, quorlite.BadRequest) as error:
            if len(batch) == 1:
                raise BadFile(batch[0][1].line, f"the row was refused: {error}") from error
            # Halving gets under a cluster's lowered limits, or finds the row that is at fault.
            self._send(batch[: len(batch) // 2])
            self._send(batch[len(batch) // 2 :])
        else:
            self.rows_written += len(batch)
            self._last_written = batch[-1]


def _batches(rows: Iterable[tuple[str, Row]]) -> Iterator[Batch]:
    batch: Batch = []
    characters = 0
    for key, row in rows:
        batch.append((key, row))
        characters += len(key) + len(row.json)
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
