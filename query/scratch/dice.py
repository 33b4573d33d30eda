"""Gives each run of a statement the same random numbers, so that it asks for the same rows."""

import secrets
import time
from hashlib import shake_128

import apsw

from quorlite.nodes.functions.chance import Source
from quorlite.nodes.functions.table import define_random_functions
from quorlite.nodes.sqlite import define
from quorlite.protocol.sql_values import SqlValue

# This is just over the step of the time in a version 7 UUID.
_NANOSECONDS_PER_DRAW = 250


class Chance:
    """Holds a statement's time and random numbers. Each is chosen when a run first asks for it."""

    def __init__(self) -> None:
        # SQLite's clock gives this, in its own unit.
        self.now: int | None = None
        self.seed = b""
        self.first_uuid_ns = 0


class Dice:
    """Replaces a connection's random functions with ones that follow a `Chance`."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection
        self._chance = Chance()
        self._draws = 0
        define(connection, "random", self._random, 0)
        define(connection, "randomblob", self._random_blob, 1)
        define_random_functions(connection, Source(self._draw, self._time_ns))

    def start(self, chance: Chance) -> None:
        """Go to the first of a statement's numbers."""
        self._chance, self._draws = chance, 0

    def _random(self) -> int:
        # SQLite never gives the lowest integer, which has no absolute value.
        return max(int.from_bytes(self._draw(8), signed=True), 1 - 2**63)

    def _random_blob(self, size: SqlValue) -> bytes:
        if not isinstance(size, int):
            [(size,)] = self._connection.execute("SELECT ifnull(CAST(? AS INT), 1)", [size])
        assert isinstance(size, int)
        if size > self._connection.limit(apsw.SQLITE_LIMIT_LENGTH):
            raise OverflowError
        return self._draw(max(size, 1))

    def _time_ns(self) -> int:
        # The statement's time stands still, so each draw adds a little, and UUIDs keep rising.
        chance = self._chance
        chance.first_uuid_ns = chance.first_uuid_ns or time.time_ns()
        return chance.first_uuid_ns + self._draws * _NANOSECONDS_PER_DRAW

    def _draw(self, size: int) -> bytes:
        chance = self._chance
        chance.seed = chance.seed or secrets.token_bytes(32)
        self._draws += 1
        return shake_128(chance.seed + self._draws.to_bytes(8)).digest(size)
