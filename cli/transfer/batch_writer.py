"""Writes rows in batches, and always knows how far it has got.

One batch is in flight while the next is read. With more, a failure could leave holes; with one,
what has been written is always the start of the file.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from msgspec import Struct

import quorlite
from quorlite._blocking.halving import send_halving
from quorlite.cli.common.failure import cause_of
from quorlite.cli.common.terminal import counted
from quorlite.cli.formats.rows import BadFile
from quorlite.protocol.errors import NOTHING_WRITTEN
from quorlite.protocol.limits import MIB

BATCH_CHARACTERS = 1 * MIB

_REFUSALS = (
    quorlite.TooLarge,
    quorlite.BadRequest,
    quorlite.ConstraintViolation,
    quorlite.SqlError,
)

Content = TypeVar("Content")


class Outgoing(Struct, Generic[Content], frozen=True, gc=False):
    """Holds a row that is to be written, with its line in the file and its size."""

    line: int
    characters: int
    content: Content
    # It may bring other rows with it, from which no batch is to part it.
    rows: int = 1


class RowRefused(BadFile):
    """The cluster refused the row at one line of the file."""

    def __init__(self, line: int, refusal: quorlite.QuorliteError) -> None:
        cause = cause_of(refusal)
        super().__init__(line, f"the row was refused: {cause}")


class BatchWriter(Generic[Content]):
    """Commits rows in order, and can say after a failure which of them were written."""

    def __init__(
        self,
        commit: Callable[[list[Content]], object],
        batch_rows: int,
        on_interrupt: Callable[[], None] | None,
    ) -> None:
        """Prepare to write batches of up to `batch_rows` rows through `commit`.

        `on_interrupt` may close the client, so that an unanswered batch is not sent again.
        """
        self._commit = commit
        self._batch_rows = batch_rows
        self._on_interrupt = on_interrupt
        self._interrupted = False
        self._last_written: Outgoing[Content] | None = None
        self._rows_in_doubt = 0
        self.rows_written = 0

    def write(self, rows: Iterable[Outgoing[Content]], on_progress: Callable[[int], None]) -> None:
        """Write all the rows, and call `on_progress` with the total after each batch."""
        # Signals reach only the main thread, so none falls between a commit and its counting.
        with ThreadPoolExecutor(1) as sender:
            in_flight: Future[None] | None = None
            try:
                for batch in batches(rows, self._batch_rows):
                    if in_flight:
                        in_flight.result()
                        on_progress(self.rows_written)
                    in_flight = sender.submit(send_halving, batch, self._send, _is_refusal)
                if in_flight:
                    in_flight.result()
                    on_progress(self.rows_written)
            except KeyboardInterrupt:
                self._interrupted = True
                if self._on_interrupt:
                    self._on_interrupt()
                raise

    def what_was_written(self, place_of: Callable[[Outgoing[Content]], str] | None = None) -> str:
        """Return a sentence that tells the user which rows were written, and which may be."""
        doubtful = counted(self._rows_in_doubt, "row")
        if self._last_written is None:
            if self._rows_in_doubt:
                return f"The first {doubtful} may have been written, all or none, and no others."
            return NOTHING_WRITTEN
        up_to = f"up to {place_of(self._last_written)}, " if place_of else ""
        perhaps = f"perhaps the next {doubtful} (all or none), " if self._rows_in_doubt else ""
        return (
            f"Written: the first {counted(self.rows_written, 'row')}, "
            f"{up_to}{perhaps}and no others."
        )

    def _send(self, batch: Sequence[Outgoing[Content]]) -> None:
        """Commit one batch or part of one, and count its rows as written or in doubt."""
        if self._interrupted:
            return
        rows = self._rows_in_doubt = sum(row.rows for row in batch)
        try:
            self._commit([row.content for row in batch])
        except quorlite.OutcomeUnknown:
            raise quorlite.Unavailable("The cluster did not say how a batch ended.") from None
        except quorlite.QuorliteError as error:
            self._rows_in_doubt = 0
            if len(batch) == 1 and _is_refusal(error):
                raise RowRefused(batch[0].line, error) from error
            raise
        else:
            self._rows_in_doubt = 0
            self.rows_written += rows
            self._last_written = batch[-1]


def _is_refusal(error: quorlite.QuorliteError) -> bool:
    return isinstance(error, _REFUSALS)


def batches(rows: Iterable[Outgoing[Content]], most_rows: int) -> Iterator[list[Outgoing[Content]]]:
    """Group rows into batches of at most `most_rows` rows and about `BATCH_CHARACTERS`."""
    batch: list[Outgoing[Content]] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += row.characters
        if len(batch) == most_rows or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
