"""Carries keys' ttls through files, as the seconds that were left and the time at which they were.

Within a cluster no wall clock moves a deadline. Between clusters nothing else can tell how long a
file has been lying about.
"""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

import apsw
import click

import quorlite
from quorlite._wire.requests import Op, put_op
from quorlite.cli.common.terminal import counted
from quorlite.cli.transfer.snapshot_copy import Pages
from quorlite.cli.transfer.tables import SchemaObject
from quorlite.protocol.deadlines import TTL_SLOT
from quorlite.query.parse.tokens import folded

EXPORTED_TABLE = "quorlite_ttl"


class Lifetime(NamedTuple):
    """Holds the seconds that a key had left, and when it had them."""

    ttl: float
    # In seconds since 1970.
    ttl_at: float


def table_definition(name: str) -> str:
    return f"CREATE TABLE {name} (key TEXT PRIMARY KEY, ttl REAL, ttl_at REAL) WITHOUT ROWID"


def exported_table_beside(users_names: Iterable[str]) -> str:
    """Name an export's table of ttls, with an underscore more than any of the user's like it."""
    alike = [name for name in map(folded, users_names) if _is_like_ours(name)]
    return max(alike, key=len) + "_" if alike else EXPORTED_TABLE


def exported_table_in(definitions: Iterable[SchemaObject]) -> str | None:
    ours = (
        d.name for d in definitions if _is_like_ours(d.name) and d.sql == table_definition(d.name)
    )
    return max(ours, key=len, default=None)


def _is_like_ours(name: str) -> bool:
    return bool(re.fullmatch(f"{EXPORTED_TABLE}_*", name))


def without_lifetimes(file: apsw.Connection, table: str, pages: Pages) -> Pages:
    """Give pages of `kv` as keys and values, and store the lifetimes that follow those."""
    for page in pages:
        lifetimes = [(row[0], *row[TTL_SLOT:]) for row in page if len(row) > TTL_SLOT]
        file.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", lifetimes)
        yield [row[:TTL_SLOT] for row in page] if lifetimes else page


class Countdown:
    """Works out what a file's keys have left, and counts those that have expired."""

    def __init__(self, from_now: bool = False) -> None:
        self._from_now = from_now
        self.left_out = 0

    def put(self, key: str, value: str, lifetime: Lifetime) -> Op | None:
        """Give the write that starts a key's ttl, or None if it has run out. Send it at once."""
        passed = 0 if self._from_now else max(0, time.time() - lifetime.ttl_at)
        left = lifetime.ttl - passed
        return put_op(key, quorlite.RawJSON(value), left) if left > 0 else None

    def report(self) -> None:
        """Say how many keys were left out, if any were."""
        if self.left_out:
            advice = "" if self._from_now else " --ttl-from-now counts each ttl from now instead."
            click.echo(
                f"Left out {counted(self.left_out, 'key')} that had expired, by this machine's "
                f"clock.{advice}",
                err=True,
            )
