"""Runs trials: parts of a statement, run early on the rows that have been fetched so far.

A trial may never end, or may fail where the statement would not. It then just has no result.
"""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.items import size_of
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.parameters import Parameters
from quorlite.query.scratch.database import ROW_BYTES, ScratchDatabase
from quorlite.query.scratch.worker import STEPS_BETWEEN_CHECKS

STEPS_A_TICK = 1000
# Values are limited too, since a text that grows for ever takes few steps but a long time.
LONGEST_VALUE = 64 * limits.KIB
ROWS_A_BATCH = 256
# This bounds a set of keys in a message. In memory the set takes about ten times as much.
MOST_KEY_BYTES = 4 * limits.MIB


@dataclass(frozen=True)
class Trial:
    """Holds what a trial found, and how many of SQLite's steps it took."""

    # These are the distinct values in each wanted column, or None if the trial did not finish.
    values: dict[int, set[SqlValue]] | None
    steps: int


def run_trial(
    scratch: ScratchDatabase,
    sql: str,
    parameters: Parameters,
    places: Collection[int],
    most_steps: int,
) -> Trial:
    """Run a query for at most `most_steps`, and collect the distinct values of some columns.

    Call it through `scratch.run`.
    """
    values: dict[int, set[SqlValue]] = {place: set() for place in places}
    bindings = parameters.named_by_place(set(range(1, len(parameters.values) + 1)))
    steps = size = 0

    def must_stop() -> bool:
        nonlocal steps
        steps += STEPS_A_TICK
        return scratch.stopped or steps > most_steps

    scratch.connection.set_progress_handler(must_stop, STEPS_A_TICK)
    try:
        with (
            scratch.guarded(ROW_BYTES // LONGEST_VALUE),
            closing(scratch.execute(sql, bindings)) as cursor,
        ):
            while rows := list(islice(cursor, ROWS_A_BATCH)):
                for place, seen in values.items():
                    new = {row[place] for row in rows} - seen
                    size += size_of(tuple(new))
                    seen |= new
                if size > MOST_KEY_BYTES * len(values):
                    return Trial(None, most_steps)
    except QuorliteError:
        return Trial(None, most_steps)
    finally:
        scratch.connection.set_progress_handler(lambda: scratch.stopped, STEPS_BETWEEN_CHECKS)
    return Trial(values, steps)
