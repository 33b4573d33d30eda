"""Describes locks in the user's terms: by the key, or by the table and the row's key values."""

import re

from quorlite.protocol import limits
from quorlite.protocol.catalog import ANSWERS, KEY_LEASES, KV, MARKERS, SCHEMA, SEQUENCES
from quorlite.protocol.key_encoding import decode_integer, decode_real
from quorlite.protocol.messages import Wanted
from quorlite.query.schema.databases import everything_in
from quorlite.query.schema.model import Schema

# This matches one value as `key_encoding.encode` writes it: NULL, a number, text or a blob.
_VALUE = re.compile(
    rb"\x01|\x02(?P<number>.{8})..|(?P<kind>[\x03\x04])(?P<content>(?:[^\0]|\0\xff)*)\0\0",
    re.DOTALL,
)


class LockNames:
    """Describes locks by the names that one schema gives their tables."""

    def __init__(self, schema: Schema) -> None:
        self._names = {view.id: view.name for view in schema.views.values()}
        # These map the hidden tables of unique constraints and of materialized views to their
        # owners.
        self._guarded: dict[int, str] = {}
        self._tallied: dict[int, str] = {}
        for relation in everything_in(schema).relations.values():
            self._names[relation.table.id] = relation.name
            self._guarded |= {unique.table.id: relation.name for unique in relation.uniques}
            if relation.tallies:
                self._tallied[relation.tallies.id] = relation.name

    def of(self, wanted: Wanted) -> str:
        table = wanted.table
        if wanted.of_index:
            return _of_index(wanted, self.of_table(table))
        if table == KV.id:
            return _of_keys(wanted)
        if table == ANSWERS.id:
            return "an idempotency key"
        if table == KEY_LEASES.id:
            return "a lease"
        if table == SCHEMA.id:
            return "the schema"
        if table in (MARKERS.id, SEQUENCES.id):
            what = "definition" if table == MARKERS.id else "automatic ids"
            return f"the {what} of {self.of_table(int.from_bytes(wanted.key))}"
        if view := self._tallied.get(table):
            return f"a value in a group of {view}"
        values = key_in_words(wanted.key)
        if guarded := self._guarded.get(table):
            known = values and not wanted.is_span
            return (
                f"the unique value ({values}) of {guarded}" if known else f"an index of {guarded}"
            )
        name = self.of_table(table)
        if not wanted.is_span:
            return f"the row ({values}) of {name}" if values else f"a row of {name}"
        if values and wanted.end == wanted.key + b"\xff":
            return f"the rows ({values}, ...) of {name}"
        return f"a range of {name}" if wanted.key else f"all of {name}"

    def of_table(self, table: int) -> str:
        return self._names.get(table, "a new or dropped table")


def _of_index(wanted: Wanted, table: str) -> str:
    if not wanted.is_span:
        return f"a place in an index of {table}"
    values = key_in_words(wanted.key) if wanted.end == wanted.key + b"\xff" else ""
    return (
        f"the entries ({values}, ...) of an index of {table}" if values else f"a range of {table}"
    )


def _of_keys(wanted: Wanted) -> str:
    if not wanted.is_span:
        return f"the key {_key(wanted.key)}"
    if wanted.end == wanted.key + b"\xff":
        return f"the keys that begin with {_key(wanted.key)}"
    start = f" from {_key(wanted.key)}" if wanted.key else ""
    end = f" before {_key(wanted.end)}" if wanted.end else ""
    return f"the keys{start}{end}" if start or end else "all keys"


def _key(key: bytes) -> str:
    return repr(key.decode(errors="replace")) + "..." * (len(key) == limits.SHOWN_KEY_BYTES)


def key_in_words(key: bytes) -> str:
    """Give the values of a row's key, or nothing if the key was cut short or is a hash."""
    values, place = [], 0
    while value := _VALUE.match(key, place):
        values.append(_literal(value))
        place = value.end()
    return ", ".join(values) if place == len(key) else ""


def _literal(value: re.Match[bytes]) -> str:
    if value["number"]:
        number = decode_real(value[0])
        is_integer = number.is_integer() and abs(number) <= 2**63
        return repr(decode_integer(value[0]) if is_integer else number)
    if not value["kind"]:
        return "NULL"
    content = value["content"].replace(b"\0\xff", b"\0")
    if value["kind"] == b"\x04":
        return f"x'{content.hex()}'"
    return repr(content.decode(errors="replace"))
