"""Running part of a statement early, on the rows that the scratch database has so far.

The part may never end, or may fail where the statement would not. It then just has no result.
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
# A path that grows for ever takes few steps, and a long time.
LONGEST_VALUE = 64 * limits.KIB
ROWS_A_BATCH = 256
# Bounds the memory of one set of keys, which is some ten times this, and the message that has it.
MOST_KEY_BYTES = 4 * limits.MIB


@dataclass(frozen=True)
class EarlyRun:
    # The distinct values in each of the places that were asked for.
    values: dict[int, set[SqlValue]] | None
    steps: int


def try_out(
    scratch: ScratchDatabase,
    sql: str,
    parameters: Parameters,
    places: Collection[int],
    most_steps: int,
) -> EarlyRun:
    """A job for `scratch.run`."""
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
                    return EarlyRun(None, most_steps)
    except QuorliteError:
        return EarlyRun(None, most_steps)
    finally:
        scratch.connection.set_progress_handler(lambda: scratch.stopped, STEPS_BETWEEN_CHECKS)
    return EarlyRun(values, steps)
